"""Published models on photographs, against LiteRT."""

import os
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps
from skimage import data
from tflite_sketch import relative_error, run_litert

import upfold

# Found without importing it, because its dependencies are not installed.
MEDIAPIPE = Path(find_spec("mediapipe").origin).parent / "modules"
FOLDER = os.environ.get("UPFOLD_TEST_MODELS")
needs_folder = pytest.mark.skipif(
    not FOLDER, reason="UPFOLD_TEST_MODELS does not name the 8-bit models' folder"
)


def photograph(name):
    return Image.fromarray(getattr(data, name)()).convert("RGB")


def pixels(picture, model):
    _, height, width, _ = model.inputs[0].shape
    return np.array(picture.resize((width, height), Image.Resampling.BILINEAR))[None]


def results(file, pictures, kernels=("AUTO",)):
    """For each picture, upfold's output and then that of each of LiteRT's kernel sets."""
    contents = Path(FOLDER, file).read_bytes()
    model = upfold.load(contents)
    for x in (pixels(picture, model) for picture in pictures):
        yield model(x), *(run_litert(contents, [x], each)[0] for each in kernels)


@pytest.mark.parametrize(
    "name",
    [
        "face_detection_full_range_sparse",
        "face_detection_short_range",
        "face_landmark",
        "hand_landmark_full",
        "hand_landmark_lite",
        "hand_recrop",
        "iris_landmark",
        "palm_detection_full",
        "palm_detection_lite",
        "pose_detection",
        "pose_landmark_full",
        "selfie_segmentation",
        "selfie_segmentation_landscape",
    ],
)
def test_mediapipe(name):
    [path] = MEDIAPIPE.glob(f"*/{name}.tflite")
    model = upfold.load(path)
    for picture in ("astronaut", "camera"):
        x = pixels(photograph(picture), model) / np.float32(255)
        outputs = model.run({model.inputs[0].name: x}).values()
        for y, expected in zip(outputs, run_litert(path.read_bytes(), [x]), strict=True):
            assert y.shape == expected.shape
            assert relative_error(y, expected) <= 1e-3


def test_the_face_attention_model_is_refused_for_its_custom_operators():
    with pytest.raises(upfold.Error) as refusal:
        upfold.load(MEDIAPIPE / "face_landmark" / "face_landmark_with_attention.tflite")
    assert str(refusal.value).endswith(
        ": Landmarks2TransformMatrix (3 nodes); TransformTensorBilinear (3 nodes); "
        "TransformLandmarks (5 nodes)"
    )


@needs_folder
def test_mobilenet_gives_the_same_class():
    for ours, theirs in results("mobilenetv2_int8.tflite", map(photograph, ["chelsea", "coffee", "camera"])):
        assert ours.dtype == np.uint8 and ours.argmax() == theirs.argmax()


@needs_folder
def test_deeplab_gives_the_same_mask():
    for ours, theirs in results("deeplabv3_mnv2_quant.tflite", map(photograph, ["astronaut", "chelsea"])):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape) and theirs.any()
        assert (ours == theirs).mean() >= 0.98


@needs_folder
def test_movenet_gives_the_confident_joints_as_closely_as_litert_agrees_with_itself():
    # A rounding can move a joint by pixels in any runtime, so one picture says little.
    views = [
        side.crop((margin, 0, 512 - margin, 512 - 2 * margin))
        for picture in map(photograph, ["astronaut", "camera"])
        for side in (picture, ImageOps.mirror(picture))
        for margin in range(0, 40, 4)
    ]
    outputs = results("movenet_lightning_int8.tflite", views, ("AUTO", "BUILTIN_WITHOUT_DEFAULT_DELEGATES"))
    ours, xnnpack, builtin = (np.concatenate(each).reshape(-1, 3) for each in zip(*outputs, strict=True))
    confident = np.minimum(xnnpack[:, 2], builtin[:, 2]) >= 0.5
    assert confident.sum() >= 100
    our_miss, their_miss = (np.abs(it - xnnpack)[confident, :2].max(axis=1).mean() for it in (ours, builtin))
    print(f"mean distances in pixels: {our_miss * 192:.2f} and {their_miss * 192:.2f}")
    assert our_miss <= their_miss
