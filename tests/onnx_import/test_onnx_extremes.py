"""Empty axes, infinities and signed zeros."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx_sketch import Sketch, assert_matches_onnxruntime, run_onnxruntime

import upfold


@pytest.mark.parametrize("shape", [(0, 3), (0, 2, 3), (2, 0, 3), (2, 1, 0, 3)])
@pytest.mark.also_on_opencl(every=2)
def test_a_linear_layer_takes_no_rows(shape):
    s = Sketch()
    data = s.model(s.node("Relu", s.node("MatMul", s.input(*[None] * (len(shape) - 1), 3), s.normal(3, 5))))
    assert upfold.load(data, fallback=False)(s.normal(*shape)).shape == (*shape[:-1], 5)


@pytest.mark.parametrize("length", [2, 200])
@pytest.mark.also_on_opencl(every=1)
def test_a_sum_keeps_an_infinity(length):
    s, x = Sketch(), np.ones((3, length), np.float32)
    x[:2, 0] = np.inf, -np.inf
    model = upfold.load(s.model(s.node("ReduceSum", s.input(3, "t"), [1], keepdims=0)), fallback=False)
    assert model(x).tolist() == [np.inf, -np.inf, length]


@pytest.mark.parametrize("exponent", [0.5, -0.5])
@pytest.mark.also_on_opencl(every=2)
def test_a_power_is_no_square_root(exponent):
    s, x = Sketch(), np.float32([-np.inf, np.inf, -0.0, 0, -1, 4, np.nan])
    data = s.model(s.node("Pow", s.input(7), exponent))
    np.testing.assert_array_equal(upfold.load(data, fallback=False)(x), run_onnxruntime(data, x)[0])


def test_a_negative_power_of_a_size():
    s = Sketch()
    power = s.node("Pow", s.node("Shape", s.input("n", "t")), -1)
    model = upfold.load(s.model(s.node("Cast", power, to=TensorProto.FLOAT)), fallback=False)
    assert model(s.normal(1, 4)).tolist() == [1, 0]


@pytest.mark.parametrize("axes", [[0], [1], [3], [2, 3]])
@pytest.mark.also_on_opencl(every=2)
def test_softmax_and_maximum_over_an_empty_axis(axes):
    s = Sketch()
    x = s.input("n", "c", "h", "w")
    data = s.model(s.node("Softmax", x, axis=axes[0]), s.node("ReduceMax", x, axes))
    empty = tuple(0 if axis == axes[0] else 3 for axis in range(4))
    assert_matches_onnxruntime(data, [empty], [(3, 3, 3, 3)], [empty])


@pytest.mark.also_on_opencl(every=1)
def test_padding_of_an_empty_tensor():
    s = Sketch()
    data = s.model(s.node("Pad", s.input(1, 4, 16, "w"), [0, 0, 1, 0, 0, 0, 0, 2], 1.5))
    assert_matches_onnxruntime(data, [(1, 4, 16, 0)], [(1, 4, 16, 3)])
