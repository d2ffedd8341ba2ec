"""float16 models: stored in float16, computed in float32."""

import json

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper
from onnx_sketch import optimized, run_onnxruntime, steps
from quantized_sketch import TypedSketch
from test_onnx_hard_nodes import LINES, convolved

import upfold

(CASE,) = (case for case in map(json.loads, LINES) if case["dtype"] == "float16")


class HalfSketch(TypedSketch):
    """Its float constants are float16 values, held in `dtype`."""

    def __init__(self, dtype):
        super().__init__()
        self.dtype = dtype

    def constant(self, values):
        values = np.asarray(values)
        rounded = values.astype(np.float16).astype(self.dtype) if values.dtype.kind == "f" else values
        return super().constant(rounded)

    def enlarged(self, x, factor):
        return self.node("Resize", x, "", super().constant([1.0, 1, factor, factor]))


def assert_within_promise(got, exact):
    assert (got.dtype, got.shape) == (np.float16, exact.shape)
    assert np.linalg.norm(got - exact) <= 1e-3 * np.linalg.norm(exact)


@pytest.mark.also_on_opencl(every=1)
def test_sums_are_not_made_in_float16():
    s = TypedSketch()
    x, weight = (s.normal(*CASE[key]).astype(np.float16) for key in ("input_shape", "weight_shape"))
    got = upfold.load(s.model(s.node("Conv", s.typed_input(x), weight, **CASE["attrs"])))(x)
    exact = convolved(CASE, torch.from_numpy(x).double(), torch.from_numpy(weight).double(), None)
    assert_within_promise(got, exact.numpy())


def normalized(s, x):
    return s.node("Relu", s.batch_norm(s.conv(s.node("Pad", x, [0, 0, 1, 1] * 2), 16, 8, (3, 3)), 8))


def gated(s, x):
    y = s.conv(x, 16, 16)
    return s.node("Mul", y, s.node("Sigmoid", s.node("GlobalAveragePool", y)))


def pointwise_after_resize(s, x):
    return s.conv(s.enlarged(x, 2), 16, 4)


def pyramid(s, x):
    small = s.node("MaxPool", x, kernel_shape=[4, 4], strides=[4, 4])
    middle = s.node("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2])
    parts = s.enlarged(small, 4), s.enlarged(middle, 2), x
    return s.conv(s.node("Concat", *parts, axis=1), 48, 8, (3, 3), pads=[1] * 4)


def with_constants(s, x):
    y = s.node("Concat", s.node("Add", s.normal(16, 1, 1), x), s.normal(1, 2, 8, 12), axis=1)
    return s.node("ReduceMax", s.node("Pad", y, [0, 0, 1, 1] * 2, mode="edge"), [2, 3])


@pytest.mark.parametrize("build", [normalized, gated, pointwise_after_resize, pyramid, with_constants])
def test_float16_is_rewritten_like_float32(build):
    x = TypedSketch().normal(1, 16, 8, 12).astype(np.float16)
    half, single = (
        s.model(build(s, s.typed_input(x.astype(s.dtype)))) for s in map(HalfSketch, ("f2", "f4"))
    )
    graph = optimized(half)
    assert steps(graph) == steps(optimized(single))
    for node in graph.nodes:
        if type(node.op).__name__ in ("Resize", "Concat", "Pad"):
            assert {value.dtype for value in (*node.inputs, node.output)} == {"float16"}
    assert_within_promise(upfold.load(half)(x), run_onnxruntime(single, x.astype("f4"))[0])


def test_casts_at_the_ends_cost_no_step():
    s = HalfSketch("f2")
    x = s.normal(1, 4, 5, 5)
    y = s.conv(s.node("Cast", s.typed_input(x), to=TensorProto.FLOAT16), 4, 3)
    model = s.model(s.node("Cast", y, to=TensorProto.FLOAT))
    assert steps(optimized(model)) == ["Conv"]
    got = upfold.load(model)(x)
    assert got.dtype == np.float32
    assert_within_promise(got.astype(np.float16), run_onnxruntime(model, x)[0])


@pytest.mark.parametrize("dtype", ["float16", "int8", "uint8"])
def test_tensors_that_are_listed_and_not_raw(dtype):
    s, values = TypedSketch(), np.array([-3, 100, 1]).astype(dtype)
    s.initializers.append(helper.make_tensor("c", helper.np_dtype_to_tensor_dtype(values.dtype), [3], values))
    got = upfold.load(s.model(s.node("Concat", s.typed_input(values), "c", axis=0)))(values)
    np.testing.assert_array_equal(got, np.tile(values, 2), strict=True)
