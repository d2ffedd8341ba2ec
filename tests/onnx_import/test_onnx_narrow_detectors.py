"""Real text detectors, made 8-bit and float16 by ONNX Runtime's own tools, on a scanned page."""

from collections import Counter
from functools import partial
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx_sketch import optimized, run_onnxruntime
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16
from quantized_sketch import integer_convolutions
from scipy import ndimage
from text_detectors import DETECTORS, installed_file, scanned_page

import upfold

THRESHOLD = 0.3  # PP-OCR's own


def detector(name):
    """Scales for each channel need opset 13."""
    return onnx.version_converter.convert_version(onnx.load(installed_file(*DETECTORS[name])), 13)


def quantize(name, folder, page, **keywords):
    path = folder / "detector.onnx"
    onnx.save(detector(name), path)
    quantization.quant_pre_process(path, path, skip_symbolic_shape=True)
    reader = SimpleNamespace(get_next=partial(next, iter([{"x": page}]), None))
    quantization.quantize_static(path, path, reader, per_channel=True, **keywords)
    return path.read_bytes()


def assert_same_text(got, expected, least_overlap):
    """Nearly the same pixels, and each one's lines are found by the other."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    masks = [result[0, 0] > THRESHOLD for result in (got, expected)]
    overlap = np.logical_and(*masks).sum() / np.logical_or(*masks).sum()
    print(f"overlap {overlap:.4f}")
    assert overlap >= least_overlap
    for mask, other in (masks, masks[::-1]):
        regions, count = ndimage.label(mask)
        lines = [line for label in range(1, count + 1) if (line := regions == label).sum() >= 100]
        assert len(lines) >= 5
        assert all(other[line].mean() > 0.8 for line in lines)


@pytest.mark.parametrize(("name", "activations"), [("PP-OCRv4", "QInt8"), ("PP-OCRv6", "QUInt8")])
def test_a_quantized_detector(name, activations, tmp_path):
    page = scanned_page(384, 192)
    model = quantize(name, tmp_path, page, activation_type=quantization.QuantType[activations])
    in_file = Counter(node.op_type for node in onnx.load_from_string(model).graph.node)
    assert integer_convolutions(model) == [True] * (in_file["Conv"] + in_file["ConvTranspose"])
    graph = optimized(model)
    floats = [node for node in graph.nodes if not node.output.is_integer]
    assert {type(node.op).__name__ for node in floats[:-1]} == {"Reduce"}
    # A step's difference spreads: on PP-OCRv6, ONNX Runtime's float and integer kernels overlap by 0.987.
    assert_same_text(upfold.load(model)(page), run_onnxruntime(model, page)[0], 0.97)


@pytest.mark.parametrize(("name", "dtype"), [("PP-OCRv4", np.float32), ("PP-OCRv6", np.float16)])
def test_a_float16_detector(name, dtype):
    page = scanned_page(384, 192).astype(dtype)
    half = convert_float_to_float16(detector(name), keep_io_types=dtype == np.float32).SerializeToString()
    graph = optimized(half)
    assert Counter(node.output.dtype for node in graph.nodes)["float16"] > 0.8 * len(graph.nodes)
    assert_same_text(upfold.load(half)(page), run_onnxruntime(half, page)[0], 0.99)
