"""Two real networks on a scanned page, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from text_detectors import DETECTORS, installed_file, scanned_page

import upfold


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
