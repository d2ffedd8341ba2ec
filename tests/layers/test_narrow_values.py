"""8-bit and float16 layers against the reference."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from instruction_sets import INSTRUCTION_SETS, using
from problems import (
    ACTIVATIONS,
    BYTES,
    LAYERS,
    LAYOUTS,
    NARROW_DTYPES,
    OPERATORS,
    Problem,
    problems,
    with_dtype,
)
from quantized_data import SCALES

import upfold
from upfold import Quantization, reference

UNIT = {name: Quantization(1) for name in ("input_quant", "weight_quant", "output_quant")}
# Large enough to be split among threads, and to span several blocks of channels and rows.
LARGE_PROBLEMS = [
    Problem("conv", (2, 70, 21, 45), (50, 70, 3, 3), {"padding": [(0, 2), (1, 1)]}, activation="relu"),
    Problem("conv", (1, 386, 19, 23), (100, 386, 1, 1), activation="silu"),
    Problem("conv", (1, 3, 131, 157), (21, 3, 3, 3), {"stride": 2, "padding": "same"}),
    Problem("conv_transpose", (1, 72, 23, 41), (72, 40, 4, 4), {"stride": 2, "padding": [(1, 1), (2, 0)]}),
    Problem("conv_transpose", (1, 32, 61, 67), (32, 3, 4, 4), {"stride": 2, "padding": 1}, activation="tanh"),
    Problem("conv_transpose", (1, 64, 301), (64, 32, 16), {"stride": 8, "padding": 4}),
    Problem("depthwise_conv", (2, 72, 37, 63), (72, 1, 3, 3), {"padding": 1}, activation="relu6"),
    Problem("upsample", (2, 21, 65, 71), geometry={"scale": 2, "mode": "linear"}),
    Problem("upsample", (1, 40, 65, 71), geometry={"scale": 3}),
]
each_set = pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)


@each_set
@pytest.mark.parametrize("operator", OPERATORS)
@settings(max_examples=25)
@given(data=st.data())
def test_random_8_bit_geometry(operator, instruction_set, data):
    problem = data.draw(problems([operator], dtypes=BYTES))
    with using(instruction_set):
        layer = problem.layer(method=data.draw(st.sampled_from(["auto", "direct"])))
        # Any output that is left unwritten is wrong.
        problem.check(layer(problem.x, out=~problem.expected()))


@each_set
@settings(max_examples=40)
@given(problem=problems(dtypes=["float16"]), method=st.sampled_from(["auto", "direct"]))
def test_random_float16_geometry(instruction_set, problem, method):
    with using(instruction_set):
        layer = problem.layer(method=method)
        problem.check(layer(problem.x, out=np.full(layer.output_shape(problem.x.shape), np.nan, np.float16)))


@pytest.mark.parametrize("dtype", NARROW_DTYPES)
@pytest.mark.parametrize("index", range(len(LARGE_PROBLEMS)))
def test_large_layers_give_the_same_bits_on_any_number_of_threads(index, dtype):
    seed = index + NARROW_DTYPES.index(dtype)
    problem = replace(with_dtype(LARGE_PROBLEMS[index], dtype, seed), layout=LAYOUTS[seed % 2])
    upfold.set_num_threads(1)
    alone = problem.layer()(problem.x)
    problem.check(alone)
    for threads in (2, 7):
        upfold.set_num_threads(threads)
        assert problem.layer()(problem.x).tobytes() == alone.tobytes()


@each_set
@pytest.mark.parametrize("operator", ["conv", "conv_transpose", "depthwise_conv"])
@pytest.mark.parametrize(
    ("x", "x_zero", "w", "w_zero"), [(255, 0, 127, 0), (255, 0, -128, 0), (0, 255, -128, 127)]
)
def test_the_largest_products_are_summed_exactly(x, x_zero, w, w_zero, operator, instruction_set):
    """The bias cancels the products, so a sum that is wrong by one is an output that is wrong by one."""
    per_group = 1 if operator == "depthwise_conv" else 64
    bias = np.arange(64, dtype=np.int32) - 9 * per_group * (x - x_zero) * (w - w_zero)
    options = UNIT | {"input_quant": Quantization(1, x_zero), "weight_quant": Quantization(1, w_zero)}
    inputs, weight = np.full((1, 64, 14, 14), x, np.uint8), np.full((64, per_group, 3, 3), w, np.int8)
    padding = 2 if operator == "conv_transpose" else 0
    with using(instruction_set):
        layer = LAYERS[operator](weight, bias, padding=padding, **options)
        assert (layer(inputs) == np.arange(64).reshape(-1, 1, 1)).all()


@each_set
def test_ties_go_to_the_even_step_before_the_zero_point_is_added(instruction_set):
    x = np.array([[[-5, -3, -1, 1, 3, 5]]], np.int8)
    with using(instruction_set):
        layer = upfold.Conv(np.ones((1, 1, 1), np.int8), **UNIT | {"output_quant": Quantization(2, 11)})
        assert layer(x).tolist() == [[[9, 9, 11, 11, 13, 13]]]


@each_set
def test_results_far_outside_the_range_saturate(instruction_set):
    x = np.array([[[-128, -1, 0, 1, 127]]], np.int8)
    with using(instruction_set):
        layer = upfold.Conv(np.ones((1, 1, 1), np.int8), **UNIT | {"output_quant": Quantization(1e-37, 3)})
        assert layer(x).tolist() == [[[-128, -128, 3, 127, 127]]]


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_every_entry_of_an_activation(activation, dtype):
    least = np.iinfo(dtype).min
    x = np.arange(least, least + 256, dtype=dtype).reshape(1, 1, -1)
    for scale in SCALES:
        for zero in (least, least + 255):
            options = {"size": (256,), "activation": activation, "input_quant": Quantization(scale, zero)}
            np.testing.assert_array_equal(upfold.upsample(x, **options), reference.upsample(x, **options))


@pytest.mark.parametrize("dtype", NARROW_DTYPES)
@pytest.mark.parametrize("index", [0, 3, 6, 7])
def test_one_layer_serves_any_size(index, dtype):
    problem = with_dtype(LARGE_PROBLEMS[index], dtype)
    layer = problem.layer()
    for batch, height, width in [(1, 9, 30), (2, 2, 2), (0, 4, 4)]:
        x = problem.x[:batch, :, :height, :width]
        problem.check(layer(x), x)


@each_set
@pytest.mark.parametrize("operator", ["conv", "conv_transpose", "depthwise_conv"])
def test_float16_keeps_subnormals_and_overflows_to_infinity(operator, instruction_set):
    x = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(1, 1, -1)
    for factor in (1, 0.375, 3):
        with using(instruction_set):
            y = LAYERS[operator](np.full((1, 1, 1), factor, np.float16))(x)
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(y, (x.astype(np.float32) * factor).astype(np.float16), strict=True)


def test_float16_sums_are_not_rounded_or_overflowed_on_the_way():
    x = np.array([[[60000], [60000], [1]]], np.float16)
    assert upfold.conv(x, [[[1], [1], [1]]], [-120000]).item() == 1
    assert upfold.conv(x, [[[-1], [-1], [0]]], activation=upfold.LeakyRelu(0.25)).item() == -30000


@settings(max_examples=30)
@given(problem=problems(activations=["relu"], dtypes=["float16"]), data=st.data())
def test_non_finite_float16_inputs_reach_exactly_the_references_outputs(problem, data):
    x = problem.x.copy()
    x.flat[data.draw(st.integers(0, x.size - 1))] = data.draw(st.sampled_from([np.nan, np.inf, -np.inf]))
    problem.check(problem.layer()(x), x)
