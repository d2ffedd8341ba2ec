"""What lies between DequantizeLinear and QuantizeLinear: the steps that it becomes, and their formulas."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx_sketch import optimized, run_onnxruntime, steps
from quantized_sketch import TypedSketch, centred, f32, run_checked, store

import upfold

CONV, EACH = "Conv", "Map"
SX, ZX, SY, ZY = f32(0.031), np.uint8(101), f32(0.043), np.uint8(90)


@pytest.fixture
def s():
    return TypedSketch()


@pytest.fixture
def x(s):
    return s.rng.permutation(np.arange(2 * 4 * 8 * 12).astype("uint8")).reshape(2, 4, 8, 12)


@pytest.fixture
def real(s, x):
    return s.dq(s.typed_input(x), SX, ZX)


def check(s, y, expected_steps, expected, *arrays):
    got = run_checked(s.model(s.q(y, SY, ZY)), expected_steps, *arrays)
    np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize("zero", [np.uint8(101), np.int8(-27)], ids=["uint8", "int8"])
@pytest.mark.also_on_opencl(every=5)
def test_quantize_divides_rounds_to_even_and_saturates(s, zero):
    ties = (np.arange(-300, 300, dtype=f32) + 0.5) * SX
    x = np.concatenate([ties, np.nextafter(ties, 0), f32([np.inf, -np.inf, 1e30, np.nan])])
    got = upfold.load(s.model(s.q(s.typed_input(x), SX, zero)))(x)
    np.testing.assert_array_equal(got, store(np.nan_to_num(x / SX, nan=-999), zero), strict=True)


@pytest.mark.also_on_opencl(every=5)
def test_dequantize_is_exact_before_a_sum(s, x, real):
    got = upfold.load(s.model(s.node("Add", real, 0.3)))(x)
    np.testing.assert_array_equal(got, centred(x, ZX) * SX + f32(0.3), strict=True)


def test_requantize(s, x, real):
    check(s, real, [EACH], store(centred(x, ZX) * (SX / SY), ZY), x)


@pytest.mark.parametrize("op_type", ["Add", "Sub", "Mul"])
@pytest.mark.also_on_opencl(every=5)
def test_binary(s, x, real, op_type):
    other, scale, zero = s.bytes("int8", 2, 4, 1, 12), f32(0.0215), np.int8(-3)
    y = s.node(op_type, real, s.dq(s.typed_input(other), scale, zero))
    a, b = centred(x, ZX), centred(other, zero)
    expected = {
        "Add": a * (SX / SY) + b * (scale / SY),
        "Sub": a * (SX / SY) - b * (scale / SY),
        "Mul": a * b * (SX * scale / SY),
    }
    # What is broadcast becomes uint8 in a step of its own.
    check(s, y, [EACH, EACH], store(expected[op_type], ZY), x, other)


def test_a_clamp_needs_no_table(s, x, real):
    y = s.node("Clip", s.node("Relu", real), -1.0, 2.0)
    check(s, y, [EACH], store(np.clip(centred(x, ZX) * SX, 0, 2) / SY, ZY), x)


def test_a_chain_with_many_roundings_is_one_table(s, x, real):
    gate = s.qdq(s.node("Clip", s.qdq(s.node("Add", real, 3.0), 0.04, np.int8(-90)), 0.0, 6.0), 0.03, ZX * 0)
    model = s.model(s.q(s.node("Div", s.qdq(s.node("Mul", real, gate), 0.15, ZY), 6.0), SY, ZY))
    np.testing.assert_array_equal(run_checked(model, ["LookUp"], x), run_onnxruntime(model, x)[0])


@pytest.mark.parametrize("op_type", ["Sigmoid", "Tanh", "LeakyRelu", "HardSwish"])
@pytest.mark.also_on_opencl(every=5)
def test_an_activation_is_a_table(s, x, real, op_type):
    run_checked(s.model(s.q(s.node(op_type, real), 0.01, np.uint8(100))), ["LookUp"], x)


def test_clamps_act_on_the_requantized_sums(s, x, real):
    y = s.qconv(real, SX, 4, 5, (3, 3))
    plain = run_checked(s.model(s.q(y, SY, ZY)), [CONV, EACH], x)
    low, high = store(f32([0, 1.5]) / SY, ZY)
    check(s, s.node("Relu", s.node("Clip", y, -1.0, 1.5)), [CONV, EACH], np.clip(plain, low, high), x)


@pytest.mark.parametrize(
    ("op_type", "constants", "attributes", "expected_steps"),
    [
        ("MaxPool", [], {"kernel_shape": [3, 3], "pads": [1, 0, 1, 2]}, ["Pool"]),
        ("ReduceMax", [[2]], {"keepdims": 0}, ["Reduce", "Reshape"]),
        ("Resize", ["", [1.0, 1, 2, 3]], {}, ["Resize"]),
        ("Pad", [[0, 0, 1, 2, 0, 1, 0, 1]], {}, ["Pad"]),
        ("Pad", [[0, 0, 1, 2, 0, 0, 2, 1]], {"mode": "reflect"}, ["Pad"]),
        ("Pad", [[0, 0, 1, 2, 0, 0, 0, 1], 1.5], {}, ["Pad"]),
        ("DepthToSpace", [], {"blocksize": 2}, ["DepthToSpace"]),
    ],
)
def test_movement_stays_in_8_bits(s, x, real, op_type, constants, attributes, expected_steps):
    model = s.model(s.q(s.node(op_type, real, *constants, **attributes), SX, ZX))
    np.testing.assert_array_equal(run_checked(model, expected_steps, x), run_onnxruntime(model, x)[0])
    graph = optimized(model)
    assert {node.output.dtype for node in graph.nodes} == {"uint8"}


def test_concat_requantizes_only_what_differs(s, x, real):
    y = s.node("Concat", real, s.dq(s.typed_input(x), SY, ZY), axis=1)
    check(s, y, [EACH, "Concat"], np.hstack([store(centred(x, ZX) * (SX / SY), ZY), x]), x, x)


@pytest.mark.also_on_opencl(every=5)
def test_a_mean(s, x, real):
    means = x.reshape(2, 4, 4, 2, 6, 2).mean((3, 5), dtype=f32)
    y = s.node("AveragePool", real, kernel_shape=[2, 2], strides=[2, 2])
    check(s, y, ["Pool", EACH], store(centred(means, ZX) * (SX / SY), ZY), x)


@pytest.mark.parametrize("counted", [0, 1])
@pytest.mark.also_on_opencl(every=5)
def test_a_mean_s_padding_is_zero_or_left_out(s, x, real, counted):
    y = s.node("AveragePool", real, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=counted)
    run_checked(s.model(s.q(y, SY, ZY)), [EACH] * counted + ["Pool", EACH], x)


def test_a_mean_over_axes_that_are_dropped(s, x, real):
    y = s.q(s.node("ReduceMean", real, [2, 3], keepdims=0), 0.01, ZY)
    run_checked(s.model(y), ["Reduce", EACH, "Reshape"], x)


@pytest.mark.also_on_opencl(every=5)
def test_linear_resize(s, x, real):
    y = s.node("Resize", real, "", [1.0, 1, 1, 2], mode="linear", coordinate_transformation_mode="asymmetric")
    blended = np.repeat(x.astype(f32), 2, axis=3)
    blended[..., 1:-1:2] = (blended[..., :-2:2] + blended[..., 2::2]) / 2
    check(s, y, ["Resize", EACH], store(centred(blended, ZX) * (SX / SY), ZY), x)


def test_what_matches_nothing_runs_in_float(s, x, real):
    y = s.node("PRelu", s.batch_norm(real, 4), s.normal(4, 1, 1))
    run_checked(s.model(s.q(y, SY, ZY)), [EACH], x)


def test_int8_is_uint8_inside(s):
    x = s.bytes("int8", 1, 3, 6, 6)
    padded = s.node("Pad", s.typed_input(x), [0, 0, 1, 1] * 2, np.int8(-5))
    y = s.node("Concat", s.node("MaxPool", padded, kernel_shape=[2, 2]), s.bytes("int8", 1, 2, 7, 7), axis=1)
    model = s.model(y, y, s.node("Cast", y, to=TensorProto.FLOAT))
    graph, loaded = optimized(model), upfold.load(model)
    assert steps(graph)[:4] == [EACH, "Pad", "Pool", "Concat"]
    assert [node.output.dtype for node in graph.nodes[:4]] == ["uint8"] * 4
    assert [info.dtype for info in loaded.inputs + loaded.outputs] == ["int8"] * 3 + ["float32"]
    for got, expected in zip(loaded(x), run_onnxruntime(model, x), strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize(
    ("op_type", "constants", "attributes", "message"),
    [
        ("GlobalAveragePool", [], {}, "GlobalAveragePool with type uint8"),
        ("DequantizeLinear", [f32(0), ZX], {}, "scale must be positive"),
        ("DequantizeLinear", [SX, np.int8(-1)], {}, "does not fit uint8"),
        ("DequantizeLinear", [f32([1, 2]), np.uint8([1, 2, 3])], {}, "does not fit the zero point"),
        ("DequantizeLinear", [f32([1, 2])], {"block_size": 2}, "do not fit blocks of 2"),
        ("QuantizeLinear", [SX, np.int32(0)], {}, "QuantizeLinear with type int32"),
        ("ConvInteger", [np.ones((1, 4, 1, 1))], {}, "must be int8 or uint8"),
        ("ConvInteger", [np.ones((3, 4, 1, 1), "int8"), ZX, np.int8([1, 2])], {}, "one zero point, or"),
    ],
)
def test_refusals(s, x, op_type, constants, attributes, message):
    with pytest.raises(upfold.Error, match=message):
        upfold.load(s.model(s.node(op_type, s.typed_input(x), *constants, **attributes)))
