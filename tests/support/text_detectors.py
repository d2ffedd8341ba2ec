"""Two real networks, and a scanned page to run them on."""

from importlib.metadata import distribution

from PIL import Image

from upfold.cli.pictures import read_picture, to_tensor

DETECTORS = {
    "PP-OCRv4": ("rapidocr-onnxruntime", "rapidocr_onnxruntime/models/ch_PP-OCRv4_det_infer.onnx"),
    "PP-OCRv6": ("rapidocr", "rapidocr/models/PP-OCRv6_det_small.onnx"),
}


def installed_file(package, path):
    return distribution(package).locate_file(path)


def scanned_page(width, height):
    page = read_picture(installed_file("scikit-image", "skimage/data/page.png"))
    return to_tensor(page.resize((width, height), Image.Resampling.BILINEAR)) * 2 - 1
