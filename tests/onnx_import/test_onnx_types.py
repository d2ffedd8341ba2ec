"""Elementwise operators on integers, conditions and float64, as a caller sees them."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx_sketch import Sketch, optimized, run_onnxruntime, steps
from opencl_forcing import posing_as

import upfold

SAMPLE = np.array([[-7, -1, 0, 3, 100, 5]])
DIVISORS = np.array([[3], [-2], [7]])


def one_node(op_type, arrays, constant=False, **attributes):
    s = Sketch(opset=20)
    if constant:
        s.initializers = [numpy_helper.from_array(x, f"c{i}") for i, x in enumerate(arrays)]
        names = [tensor.name for tensor in s.initializers]
    else:
        names = [s.input(*x.shape, kind=helper.np_dtype_to_tensor_dtype(x.dtype)) for x in arrays]
    return untyped(s, s.node(op_type, *names, **attributes))


def untyped(s, output):
    graph = helper.make_graph(
        s.nodes, "g", s.inputs, [helper.make_empty_tensor_value_info(output)], s.initializers
    )
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", s.opset)], ir_version=9
    ).SerializeToString()


@pytest.mark.also_on_opencl(every=7)
@pytest.mark.parametrize("dtype", ["int32", "int64", "float64"])
@pytest.mark.parametrize("op_type", ["Div", "Mod", "Max", "Sub", "GreaterOrEqual", "Equal"])
def test_constants_and_inputs_give_what_onnxruntime_gives(op_type, dtype):
    arrays = [(SAMPLE * 20_000_001).astype(dtype), DIVISORS.astype(dtype)]
    attributes = {"fmod": int(dtype == "float64")} if op_type == "Mod" else {}
    (expected,) = run_onnxruntime(data := one_node(op_type, arrays, **attributes), *arrays)
    np.testing.assert_array_equal(upfold.load(data)(*arrays), expected, strict=True)
    folded = upfold.load(one_node(op_type, arrays, constant=True, **attributes))
    np.testing.assert_array_equal(folded(), expected, strict=True)


@pytest.mark.parametrize("bounds", [(-2, 2**40 + 1), (-2, None), (None, 4), (9, 4)])
def test_clip_takes_integer_bounds_from_the_call(bounds):
    s, x = Sketch(), SAMPLE * 2**38
    names = [s.input(*x.shape, kind=TensorProto.INT64)]
    names += ["" if bound is None else s.input(kind=TensorProto.INT64) for bound in bounds]
    model = upfold.load(untyped(s, s.node("Clip", *names)))
    got = model(x, *(np.int64(bound) for bound in bounds if bound is not None))
    np.testing.assert_array_equal(got, np.clip(x, *bounds), strict=True)


@pytest.mark.also_on_opencl(every=1)
def test_a_mask_from_token_numbers_is_one_step():
    s = Sketch()
    ids, scores = s.input("n", kind=TensorProto.INT64), s.input("n")
    keep = s.node("And", s.node("Not", s.node("Equal", ids, 2**53 + 1)), s.node("Less", ids, 2**60))
    data = s.model(s.node("Where", keep, scores, -np.inf))
    assert steps(optimized(data)) == ["Map"]
    got = upfold.load(data)([2**53, 2**53 + 1, 2**60, -1], [1, 2, 3, 4])
    np.testing.assert_array_equal(got, [1, -np.inf, -np.inf, 4])


def test_lists_must_suit_the_type():
    negation = upfold.load(one_node("Not", [np.zeros(2, bool)]))
    assert negation([True, False]).tolist() == [False, True]
    with pytest.raises(upfold.Error, match="must be an array of bool"):
        negation([1, 0])
    absolute = upfold.load(one_node("Abs", [np.zeros(1, np.int64)]))
    assert absolute([2**63 - 1]).tolist() == [2**63 - 1]
    with pytest.raises(upfold.Error, match="must fit int64"):
        absolute([2**63])
    with pytest.raises(upfold.Error, match="must be an array of int64, got int32"):
        absolute(np.zeros(1, np.int32))


@pytest.mark.parametrize(
    ("op_type", "dtype"),
    [("Sin", "float64"), ("Erf", "float64"), ("Sqrt", "int32"), ("Not", "uint8"), ("Neg", "bool")],
)
def test_refusals_name_the_type(op_type, dtype):
    with pytest.raises(upfold.Error, match=f"{op_type} with type {dtype}"):
        upfold.load(one_node(op_type, [np.zeros(2, dtype)]))


def test_a_pool_does_not_round_float64():
    with pytest.raises(upfold.Error, match="MaxPool with type float64"):
        upfold.load(one_node("MaxPool", [np.zeros((1, 1, 4))], kernel_shape=[2]))


def test_an_opencl_device_without_float64_is_named():
    x = np.ones(3)
    with posing_as(has_float64=False), pytest.raises(upfold.Error, match="float64, which the OpenCL device"):
        upfold.load(one_node("Neg", [x]), device="opencl")(x)
