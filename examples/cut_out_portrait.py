"""Makes the background of a portrait transparent, with MediaPipe's selfie model.

pip install pillow && pip install --no-deps mediapipe==0.10.14
python examples/cut_out_portrait.py portrait.jpg cut-out.png
"""

import sys
from importlib.metadata import distribution

import numpy as np
from PIL import Image, ImageOps

import upfold

MODEL = "mediapipe/modules/selfie_segmentation/selfie_segmentation.tflite"

source, output = sys.argv[1:]
model = upfold.load(distribution("mediapipe").locate_file(MODEL))
_, height, width, _ = model.inputs[0].shape

picture = ImageOps.exif_transpose(Image.open(source)).convert("RGB")
small = np.asarray(picture.resize((width, height), Image.Resampling.BILINEAR), np.float32) / 255
mask = Image.fromarray(np.round(model(small[None])[0, ..., 0] * 255).astype(np.uint8))
picture.putalpha(mask.resize(picture.size, Image.Resampling.BILINEAR))
picture.save(output)
