"""Convolution on AMX, or where the processor lacks that, on its emulation."""

import numpy as np
import pytest
from bfloat16_checks import check_bfloat16
from forcing import forcing_boxes, forcing_method
from generated import kernels_of
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from instruction_sets import LINUX
from matrix_unit_emulation import using_a_matrix_unit
from method_sample import with_weights
from object_files import undefined_symbols
from problems import BYTES, Problem, problems
from uneven_data import assert_accurate_everywhere

import upfold
from upfold.backends.cpu.codegen.jit import assembly, compile_object
from upfold.backends.cpu.isa import ALL_SETS, available_sets

AMX = next(isa for isa in ALL_SETS if isa.matrix_unit)


@pytest.mark.parametrize("name", ["matrix unit", "stacked matrix unit"])
@settings(max_examples=60 if AMX.name in available_sets() else 12, suppress_health_check=list(HealthCheck))
@given(data=st.data(), seed=st.integers(0, 1000))
def test_sums_are_exact(name, data, seed):
    operators = ["conv_transpose"] if "stacked" in name else ["conv", "conv_transpose"]
    problem = with_weights(data.draw(problems(operators)), BYTES[seed % 2], byte_weights=True)
    with using_a_matrix_unit(), forcing_method(name, seed) as used:
        layer, cut_layer = problem.layer(), problem.layer()
        layer.explain(problem.x.shape, problem.dtype)
        assume(used)
        y = layer(problem.x)
        problem.check(y)
        with forcing_boxes(seed):
            np.testing.assert_array_equal(cut_layer(problem.x), y)


@pytest.mark.parametrize("name", ["matrix unit", "stacked matrix unit"])
@settings(max_examples=15, suppress_health_check=list(HealthCheck))
@given(data=st.data(), seed=st.integers(0, 1000))
def test_bfloat16_layers(name, data, seed):
    operators = ["conv_transpose"] if "stacked" in name else ["conv", "conv_transpose"]
    problem = data.draw(problems(operators))
    with using_a_matrix_unit(), forcing_method(name, seed) as used:
        layer, cut_layer = (problem.layer(precision="bfloat16") for _ in range(2))
        layer.explain(problem.x.shape)
        assume(used)
        check_bfloat16(problem, layer, cut_layer, seed)


LARGEST = float(np.finfo(np.float32).max)


def run_split(problem, x, weight, seed):
    bias = problem.weights[1] * np.float32(
        abs(x[np.isfinite(x)]).mean(dtype=np.float64) * abs(weight).mean(dtype=np.float64)
    )
    with using_a_matrix_unit(), forcing_method("split matrix unit", seed) as used:
        y = upfold.Conv(weight, bias, **problem.options)(x)
    assert used[0].in_place == (seed == 0)
    assert_accurate_everywhere(problem, x, weight, bias, y, "")


@pytest.fixture
def layer():
    return Problem("conv", (1, 40, 6, 9), (37, 40, 3, 3), {"padding": 1})


@pytest.mark.parametrize("seed", [0, 1], ids=["in place", "gathered"])
@pytest.mark.parametrize(
    ("input_size", "weight_size"),
    [(1, 1), (1e-37, 1e30), (1e30, 1e-37), (1e-17, 1e-18), (1e36, 1e-3), (1e-20, 1e37), (1e17, 1e17)],
)
def test_split_operands_may_have_any_size(layer, seed, input_size, weight_size):
    x, weight = (np.copysign(1 + abs(it), it) for it in (layer.x, layer.weights[0]))
    run_split(layer, x * np.float32(input_size), weight * np.float32(weight_size), seed)


@pytest.mark.parametrize("seed", [0, 1], ids=["in place", "gathered"])
@pytest.mark.parametrize(
    "bits", [0x7F7FFFFF, 0xFF7FFFFF, 0x7F800000, 0xFF800000, 0x7F800001, 0xFFFFFFFF], ids=hex
)
def test_split_keeps_the_largest_floats_infinities_and_every_nan(layer, seed, bits):
    x, weight = layer.x.copy(), np.tanh(layer.weights[0]) / 2
    x[0, 33, 2, 4] = np.uint32(bits).view(np.float32)
    with np.errstate(all="ignore"):
        run_split(layer, x, weight, seed)


def test_split_weights_may_be_the_largest_floats(layer):
    x, weight = layer.x / 100, layer.weights[0].copy()
    weight[:, 3, 1, 1], x[0, 3, 2, 2] = LARGEST, np.inf
    run_split(layer, x, weight, 0)


@pytest.mark.parametrize(
    ("options", "splits"), [({}, True), ({"method": "direct"}, False), ({"activation": "tanh"}, False)]
)
def test_a_wide_layer_is_split_unless_that_is_too_coarse(options, splits):
    weight = np.random.default_rng(0).standard_normal((256, 256, 1), np.float32)
    with using_a_matrix_unit():
        assert ("split matrix unit" in upfold.Conv(weight, **options).explain((1, 256, 999))) == splits


@pytest.mark.parametrize(
    ("dtype", "product", "products", "loads"),
    [("uint8", "tdpbusd", 4 + 2, 4 + 3), ("float32", "tdpbf16ps", 12 + 6, 8 + 6)],
)
def test_a_whole_block_and_half_of_one_load_each_operand_once(dtype, product, products, loads):
    problem = Problem("conv", (1, 256, 32, 32), (256, 256, 1, 1), layout="channels_last")
    (kernel,) = kernels_of(
        problem if dtype == "float32" else with_weights(problem, dtype, byte_weights=True), AMX
    )
    text = assembly(AMX, kernel, LINUX)
    assert [text.count(name) for name in (product, "tileload", "tilestore")] == [products, loads, 4]
    assert not undefined_symbols(compile_object(AMX, kernel, LINUX))
