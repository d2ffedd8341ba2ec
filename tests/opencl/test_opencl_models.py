"""Published models on the first OpenCL device, against the CPU back end."""

import os
from pathlib import Path

import numpy as np
import pytest
from onnx import parser
from opencl_forcing import has_gpu
from small_models import HEADER
from text_detectors import DETECTORS, installed_file, scanned_page

import upfold
from upfold.frontends.source import read_source
from upfold.frontends.tflite.file import read_entry

FOLDER = os.environ.get("UPFOLD_TEST_MODELS")


def can_take_long(request):
    return has_gpu() or request.config.getoption("--all-on-opencl")


def on_gpu_or_asked(request):
    if not can_take_long(request):
        pytest.skip("takes minutes to build on a processor: pass --all-on-opencl")


@pytest.mark.parametrize("name", DETECTORS)
def test_text_detector(name, request):
    on_gpu_or_asked(request)
    path = installed_file(*DETECTORS[name])
    model, on_cpu = upfold.load(path, device="opencl"), upfold.load(path)
    for x in (scanned_page(384, 192), scanned_page(480, 672)):
        expected = on_cpu(x)
        assert expected.max() > 0.9
        np.testing.assert_allclose(model(x), expected, rtol=0, atol=2e-3, strict=True)


@pytest.mark.skipif(not FOLDER, reason="UPFOLD_TEST_MODELS does not name the 8-bit models' folder")
@pytest.mark.parametrize("name", ["mobilenetv2_int8", "deeplabv3_mnv2_quant", "movenet_lightning_int8"])
def test_an_8_bit_model_gives_the_same_bits(name, request):
    if name != "mobilenetv2_int8":
        on_gpu_or_asked(request)
    path = Path(FOLDER, f"{name}.tflite")
    # The first three blocks hold each kind of layer but the last few.
    outputs = None if can_take_long(request) else read_entry(read_source(path), None)[0].operators[11].outputs
    model, on_cpu = (upfold.load(path, outputs=outputs, device=each) for each in ("opencl", "cpu"))
    (info,) = model.inputs
    page = scanned_page(info.shape[2], info.shape[1])
    x = (np.moveaxis(page - page.min(), 1, -1) * (255 / np.ptp(page))).astype(np.uint8)
    np.testing.assert_array_equal(model(x), on_cpu(x), strict=True)


def test_max_pooling_and_activations_pass_nan_on():
    text = f"""{HEADER} g (float[1, 1, 7] x) => (float[1, 1, 6] y) <float low = {{0}}, float high = {{6}}>
    {{ a = MaxPool <kernel_shape = [2]> (x) b = Relu(a) c = Clip(b, low, high) y = Sigmoid(c) }}"""
    model = upfold.load(parser.parse_model(text).SerializeToString(), device="opencl")
    y = model(np.array([[[1, np.nan, -np.inf, -np.inf, np.inf, np.nan, 0]]], np.float32))
    np.testing.assert_allclose(y[0, 0], [np.nan, np.nan, 0.5, 1 / (1 + np.exp(-6)), np.nan, np.nan], 1e-6)
