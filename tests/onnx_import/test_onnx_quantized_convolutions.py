"""8-bit convolutions in each of ONNX's forms: exact against the formula, and within 1 of ONNX Runtime."""

import json

import numpy as np
import pytest
from onnx_sketch import assert_close, run_onnxruntime
from quantized_sketch import TypedSketch, centred, exact_sums, f32, integer_convolutions, run_checked, store
from test_onnx_hard_nodes import LINES

import upfold

LISTED = [case for case in map(json.loads, LINES) if "quant" in case]
X_SCALE = f32(0.02)


def case(name, op, dtype, weight_shape, expected_shape, quant, **attributes):
    shape = [2, 4, 6, 7][: len(weight_shape)]
    shapes = {"input_shape": shape, "weight_shape": weight_shape, "expected_shape": expected_shape}
    return {"id": name, "op": op, "dtype": dtype, "bias": True, "attrs": attributes, "quant": quant, **shapes}


BY_OUTPUT = {"weight_dtype": "uint8", "weight_axis": 0, "x_zero_point": 7, "w_zero_point": 120}
BY_COLUMN = BY_OUTPUT | {"weight_axis": 1}
PER_TENSOR = {"weight_dtype": "int8", "x_zero_point": -20, "w_zero_point": 3}
MORE = [
    case("grouped", "Conv", "uint8", [6, 2, 3, 3], [2, 6, 5, 8], BY_OUTPUT, group=2, pads=[1, 2, 0, 1]),
    case("dilated-1d", "Conv", "int8", [5, 4, 2], [2, 5, 4], PER_TENSOR, dilations=[2]),
    case(
        "ct-groups",
        "ConvTranspose",
        "uint8",
        [4, 3, 2, 2],
        [2, 6, 12, 14],
        BY_COLUMN,
        group=2,
        strides=[2, 2],
    ),
    case("ct-depthwise", "ConvTranspose", "int8", [4, 1, 3, 3], [2, 4, 8, 9], PER_TENSOR, group=4),
    case(
        "qlinear-by-output",
        "QLinearConv",
        "uint8",
        [3, 4, 1, 1],
        [2, 3, 6, 7],
        BY_OUTPUT | {"w_zero_point": 0},
    ),
]


def test_the_cases_are_all_there():
    assert len(LISTED) == 7


@pytest.mark.parametrize("case", LISTED + MORE, ids=lambda case: case["id"])
@pytest.mark.also_on_opencl(every=7)
def test_single_layer(case):
    s, quant, op, attributes = TypedSketch(), case["quant"], case["op"], case["attrs"]
    x, weight = (
        s.bytes(case["dtype"], *case["input_shape"]),
        s.bytes(quant["weight_dtype"], *case["weight_shape"]),
    )
    if "data" in case:
        x[...], weight[...] = 255, 127
    axis, channels, ones = quant.get("weight_axis"), case["expected_shape"][1], [1] * (x.ndim - 2)
    count = () if axis is None else weight.shape[axis]
    w_scale = f32(s.rng.uniform(0.005, 0.01, count))
    w_zero = np.full(count, quant.get("w_zero_point", 0), weight.dtype)
    if axis is not None and w_zero.any():
        w_zero += np.arange(count, dtype=weight.dtype)
    x_zero, y_zero = x.dtype.type(quant.get("x_zero_point", 5)), x.dtype.type(9 if x.dtype == "int8" else 130)
    bias = s.rng.integers(-5000, 5000, channels, "int32") if case["bias"] else None

    along = [-1 if a == axis else 1 for a in range(x.ndim)]
    sums = exact_sums(case, centred(x, x_zero), centred(weight, w_zero.reshape(along)), bias)
    units = X_SCALE * np.resize(w_scale, channels)
    y_scale = f32(np.abs(sums * units.reshape(-1, *ones)).max() / 110)
    expected = store(sums.astype(f32) * (units / y_scale).reshape(-1, *ones), y_zero)

    name = s.typed_input(x)
    if op == "ConvInteger":
        y, expected = s.node(op, name, weight, x_zero, w_zero, **attributes), sums
    elif op == "QLinearConv":
        constants = [X_SCALE, x_zero, weight, w_scale, w_zero, y_scale, y_zero]
        y = s.node(op, name, *constants, *([] if bias is None else [bias]), **attributes)
    else:
        constants = s.dq(weight, w_scale, w_zero, axis=axis or 0), s.dq(bias, units, bias * 0, axis=0)
        y = s.q(s.node(op, s.dq(name, X_SCALE, x_zero), *constants, **attributes), y_scale, y_zero)
    model = s.model(y)
    assert integer_convolutions(model) == [True]
    got = upfold.load(model)(x)
    np.testing.assert_array_equal(got, expected, strict=True)
    # ONNX Runtime's uint8 by int8 products saturate on AVX2, so its answer there depends on the processor.
    if (op, x.dtype, weight.dtype) != ("QLinearConv", "uint8", "int8"):
        assert np.abs(got.astype(int) - run_onnxruntime(model, x)[0]).max() <= 1


@pytest.fixture
def s():
    return TypedSketch()


@pytest.fixture
def x(s):
    return s.bytes("uint8", 1, 4, 6, 7)


@pytest.fixture
def real(s, x):
    return s.dq(s.typed_input(x), X_SCALE, np.uint8(120))


@pytest.mark.parametrize("kind", ["float", "another scale", "a zero point", "too large for the sums"])
def test_a_bias_that_is_not_in_steps_is_added_in_float(s, x, real, kind):
    weight, steps = s.dq(s.bytes("int8", 3, 4, 1, 1), 0.004, np.int8(0)), np.int32([-900, 33, 5000])
    unit = X_SCALE * f32(0.004)
    bias = {
        "float": lambda: s.normal(3),
        "another scale": lambda: s.dq(steps, 0.0003, np.int32(0)),
        "a zero point": lambda: s.dq(np.int8([1, 2, 3]), 0.01, np.int8(-100)),
        "too large for the sums": lambda: s.dq(np.int32([2**31 - 1, 0, 7]), unit, np.int32(0)),
    }[kind]()
    model = s.model(s.q(s.node("Conv", real, weight, bias), 0.02, np.uint8(128)))
    run_checked(model, ["Conv", "Map"], x)
    assert integer_convolutions(model) == [True]


def test_a_weight_that_the_file_quantizes_itself(s, x, real):
    weight = s.qdq(s.normal(3, 4, 3, 3) / 6, 0.004, np.int8(0))
    model = s.model(s.q(s.node("Conv", real, weight), 0.04, np.uint8(128)))
    run_checked(model, ["Conv", "Map"], x)
    assert integer_convolutions(model) == [True]


@pytest.mark.parametrize("kind", ["float", "scaled by input", "a scale of zero"])
def test_other_weights_run_in_float(s, x, real, kind):
    raw, zeros = s.bytes("int8", 4, 4, 1, 1), np.zeros(4, "int8")
    weight = {
        "float": lambda: s.normal(4, 4, 1, 1),
        "scaled by input": lambda: s.dq(raw, [0.001, 0.002, 0.003, 0.004], zeros, axis=1),
        "a scale of zero": lambda: s.dq(raw, [0.001, 0, 0.003, 0.004], zeros, axis=0),
    }[kind]()
    model = s.model(s.q(s.node("Conv", real, weight), 0.04, np.uint8(128)))
    run_checked(model, ["Map", "Conv", "Map"], x)
    assert integer_convolutions(model) == [False]


def test_sums_that_are_wanted_in_float_too_are_made_once(s, x, real):
    y = s.qconv(real, X_SCALE, 4, 5)
    model = s.model(y, s.q(y, 0.04, np.int8(0)))
    assert integer_convolutions(model) == [True]
    got, expected = upfold.load(model)(x), run_onnxruntime(model, x)
    assert_close(got[0], expected[0])
    assert np.abs(got[1].astype(int) - expected[1]).max() <= 1


def test_sums_past_int32_are_refused(s):
    x = s.typed_input(np.zeros((1, 70000, 1), "uint8"))
    with pytest.raises(upfold.Error, match="past int32"):
        upfold.load(s.model(s.node("ConvInteger", x, np.full((1, 70000, 1), 127, "int8"))))
