"""A transposed convolution with a long hop, which back ends run as frames and their sum."""

import numpy as np
import pytest
from onnx_sketch import Sketch, assert_close, assert_matches_onnxruntime, optimized, steps

import upfold
from upfold.ir.passes.overlap_add import overlap_add

DEPTH = 130


def synthesis(kernel, channels=1, **attributes):
    s = Sketch()
    x = s.input(None, DEPTH, None)
    return s.model(s.conv(x, DEPTH, channels, (kernel,), transposed=True, strides=[64], **attributes))


@pytest.mark.also_on_opencl(every=3)
@pytest.mark.parametrize(
    ("kernel", "attributes"),
    [
        (150, {"channels": 2, "pads": [43, 20]}),
        (256, {}),
        (256, {"pads": [96, 96], "output_padding": [5]}),
        (128, {"output_padding": [63]}),
        (131, {"auto_pad": "SAME_UPPER"}),
    ],
)
def test_it_gives_the_convolution(kernel, attributes):
    model = synthesis(kernel, **attributes)
    assert "Pad" in steps(overlap_add(optimized(model)))
    assert_matches_onnxruntime(model, [(1, DEPTH, 1)], [(2, DEPTH, 23)])


def test_a_lone_layer_keeps_an_infinity_within_its_frame():
    layer = upfold.ConvTranspose(np.ones((DEPTH, 1, 150), np.float32), stride=64)
    x = np.ones((1, DEPTH, 9), np.float32)
    x[0, 3, 4] = np.inf
    np.testing.assert_array_equal(np.flatnonzero(~np.isfinite(layer(x))), np.arange(256, 256 + 150))


def test_it_streams():
    model = upfold.load(synthesis(150, pads=[43, 20]))
    x, stream = np.random.default_rng(0).standard_normal((1, DEPTH, 40), np.float32), model.stream()
    pieces = [stream.push(piece) for piece in np.split(x, [1, 1, 2, 30], -1)]
    assert_close(np.concatenate([*pieces, stream.flush()], -1), model(x))
