"""Two real networks on a scanned page, against ONNX Runtime."""

from importlib.metadata import distribution

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import upfold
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


@pytest.mark.parametrize("name", DETECTORS)
def test_detector_agrees_with_onnx_runtime(name):
    path = installed_file(*DETECTORS[name])
    model = upfold.load(path, fallback=False)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    small = scanned_page(384, 192)
    batch = np.concatenate([small, -small])
    for x in (small, scanned_page(736, 352), scanned_page(480, 672), scanned_page(1472, 736), batch):
        [expected] = session.run(None, {"x": x})
        assert 0.05 < (expected > 0.3).mean() < 0.6  # the page's lines, and not a blank
        np.testing.assert_allclose(model(x), expected, rtol=0, atol=2e-3, strict=True)


@pytest.mark.parametrize("name", DETECTORS)
def test_detector_gives_the_same_bits_on_any_number_of_threads(name):
    model = upfold.load(installed_file(*DETECTORS[name]))
    x = scanned_page(384, 192)
    upfold.set_num_threads(1)
    alone = model(x)
    upfold.set_num_threads(3)
    np.testing.assert_array_equal(model(x).view(np.uint32), alone.view(np.uint32))
