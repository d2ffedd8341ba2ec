"""What 8-bit and float16 layers take, and what they refuse."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from problems import BYTES, NARROW_DTYPES, Problem, problems, with_dtype

import upfold
from upfold import Quantization

CONV = Problem("conv", (2, 5, 6, 7), (5, 5, 3, 3), {"padding": 1})
X, WEIGHT = np.ones((1, 4, 5, 5), np.uint8), np.ones((4, 1, 3, 3), np.int8)
UNIT = {name: Quantization(1) for name in ("input_quant", "weight_quant", "output_quant")}
NO_QUANTIZATION = dict.fromkeys(UNIT)


@pytest.mark.parametrize("function", [upfold.conv, upfold.conv_transpose, upfold.depthwise_conv])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": X.astype(np.float32)}, "input must be a uint8 or int8 array, got float32"),
        ({"x": X.astype(np.float16)}, "input must be a uint8 or int8 array, got float16"),
        ({"x": X.astype(np.int32)}, "input must be a uint8 or int8 array, got int32"),
        ({"x": X.astype(bool)}, "input must be a uint8 or int8 array, got bool"),
        ({"x": X.tolist()}, "input must be a uint8 or int8 array, got list"),
        (NO_QUANTIZATION, "got int8.*need input_quant, weight_quant and output_quant"),
        (NO_QUANTIZATION | {"weight": WEIGHT / 2}, "got uint8.*need input_quant"),
        ({"input_quant": None}, "missing: input_quant"),
        ({"weight_quant": None}, "weight_quant"),
        ({"output_quant": None}, "missing: output_quant"),
        ({"input_quant": (0.5, 3)}, r"input_quant must be an upfold.Quantization, got \(0.5, 3\)"),
        ({"weight": WEIGHT / 2}, "weight of an 8-bit layer must be a uint8 or int8 array, got float64"),
        ({"weight": WEIGHT.astype(np.int16)}, "weight of an 8-bit layer must be.*got int16"),
        ({"bias": np.ones(4, np.float32)}, "bias of an 8-bit layer must be.*int32, got float32"),
        ({"bias": [0.5] * 4}, "bias of an 8-bit layer must be.*int32"),
        ({"bias": [2**31] * 4}, "bias of an 8-bit layer must fit int32"),
        ({"bias": [1] * 3}, "bias must hold one value for each of 4"),
        ({"bias": [2**31 - 2000] * 4}, "past int32"),
        ({"input_quant": Quantization(1, -1)}, "input_quant: the zero point -1 does not fit uint8"),
        ({"output_quant": Quantization(1, 256)}, "output_quant: the zero point 256 does not fit uint8"),
        ({"x": X.view(np.int8), "input_quant": Quantization(1, 128)}, "128 does not fit int8"),
        ({"weight_quant": Quantization(1, 128)}, "weight's zero point 128 does not fit int8"),
        ({"input_quant": Quantization([1, 2, 3, 4])}, "input_quant: only a weight may have more than one"),
        ({"weight_quant": Quantization([1, 2, 3])}, "one scale, or one for each of 4 output channels; got 3"),
        ({"weight_quant": Quantization(1, [1, 2])}, "one zero point, or one for each of 4"),
        ({"input_quant": Quantization(1e30), "weight_quant": Quantization(1e30)}, "too large for float32"),
        ({"activation": "swish"}, "activation must be"),
        ({"activation": ["relu"]}, "activation must be"),
        ({"out": np.ones((1, 4, 5, 5), np.int8)}, "out must be uint8, got int8"),
        ({"out": np.ones((1, 4, 5, 5), np.float32)}, "out must be uint8, got float32"),
        ({"out": np.ones((1, 4, 5, 4), np.uint8)}, "out must have shape"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_8_bit_convolution_arguments(function, arguments, message):
    with pytest.raises(upfold.Error, match=message):
        function(**{"x": X, "weight": WEIGHT, "groups": 4, "padding": 1, **UNIT, **arguments})


def test_products_that_could_pass_int32_are_refused():
    with pytest.raises(upfold.Error, match="past int32"):
        upfold.Conv(np.full((1, 66000, 1), -128, np.int8), **UNIT)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": X / 2, "input_quant": Quantization(1)}, "input must be a uint8 or int8 array, got float64"),
        ({"x": X.astype(np.int16)}, "float32 or float16 or uint8 or int8 array, got int16"),
        ({"output_quant": Quantization(1)}, "missing: input_quant"),
        ({"activation": "relu"}, "activation on uint8 input needs input_quant"),
        ({"x": X.astype(np.float16), "out": np.ones((1, 4, 10, 10), np.float32)}, "out must be float16"),
    ],
)
def test_upsample_arguments(arguments, message):
    with pytest.raises(upfold.Error, match=message):
        upfold.upsample(**{"x": X, "scale": 2, **arguments})


@pytest.mark.parametrize(
    ("scale", "zero_point"),
    [(0, 0), (-1, 0), (np.nan, 0), (1e39, 0), ("1", 0), ([], 0), ([[1]], 0), (1, 0.5)],
)
def test_a_bad_quantization_is_refused(scale, zero_point):
    with pytest.raises(upfold.Error, match="zero_point must" if zero_point else "scale must"):
        Quantization(scale, zero_point)


def test_explain_takes_the_types_that_the_layer_does():
    layer = upfold.DepthwiseConv(WEIGHT, **UNIT)
    assert layer.output_shape(X.shape) == (1, 4, 3, 3)
    assert layer.explain(X.shape) == layer.explain(X.shape, np.uint8)
    assert "(1, 4, 3, 3)" in layer.explain(X.shape, "int8")
    with pytest.raises(upfold.Error, match="dtype must be 'uint8' or 'int8', got 'float32'"):
        layer.explain(X.shape, np.float32)
    with pytest.raises(upfold.Error, match="dtype must be a NumPy type, got 'bytes8'"):
        layer.explain(X.shape, "bytes8")


@settings(max_examples=30)
@given(problem=problems(dtypes=NARROW_DTYPES))
def test_functions_take_narrow_types(problem):
    problem.check(problem.call_function())


def test_functions_tell_apart_weights_that_differ_only_in_type_or_quantization():
    x, weight = np.ones((1, 1, 1), np.int8), np.full((1, 1, 1), -2, np.int8)
    assert upfold.conv(x, weight, **UNIT).item() == -2
    assert upfold.conv(x, weight.view(np.uint8), **UNIT).item() == 127
    assert upfold.conv(x, weight, **UNIT | {"weight_quant": Quantization(3)}).item() == -6


def test_one_layer_serves_each_of_its_types_in_turn():
    layer = upfold.Upsample(2)
    for dtype in 2 * ["float32", *NARROW_DTYPES]:
        x = np.arange(6, dtype=dtype).reshape(1, 2, 3)
        np.testing.assert_array_equal(layer(x), x.repeat(2, -1), strict=True)


@pytest.mark.parametrize("dtype", NARROW_DTYPES)
def test_strided_read_only_and_overlapping_arrays(dtype):
    problem = with_dtype(CONV, dtype)
    layer, x = problem.layer(), problem.x
    problem.check(layer(x))
    problem.check(layer(np.asfortranarray(x), out=np.zeros_like(x, order="F")))
    problem.check(layer(np.broadcast_to(x, x.shape)))
    problem.check(layer(x.astype(x.dtype.newbyteorder())))
    shared = x.copy()
    problem.check(layer(shared, out=shared))


@pytest.mark.parametrize("dtype", NARROW_DTYPES)
def test_a_layer_owns_its_weights_and_survives_pickling(dtype):
    problem = replace(with_dtype(CONV, dtype), activation="tanh")
    weights = [array.copy() for array in problem.weights]
    layer = upfold.Conv(*weights, **problem.options)
    for array in weights:
        array[...] = 0
    problem.check(layer(problem.x))
    problem.check(pickle.loads(pickle.dumps(layer))(problem.x))


@pytest.mark.parametrize("dtype", BYTES)
def test_the_depth_multiplier_follows_the_input(dtype):
    problem = with_dtype(Problem("depthwise_conv", (1, 10, 4, 5), (10, 1, 3, 3), {"padding": 1}), dtype)
    layer = problem.layer()
    for channels in (10, 5, 2, 1):
        problem.check(layer(problem.x[:, :channels]), problem.x[:, :channels])
