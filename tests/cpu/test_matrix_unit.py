"""8-bit convolution on AMX, or where the processor lacks that, on its emulation."""

import numpy as np
import pytest
from forcing import forcing_boxes, forcing_method
from generated import kernels_of
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from instruction_sets import LINUX
from matrix_unit_emulation import using_a_matrix_unit
from method_sample import with_weights
from object_files import undefined_symbols
from problems import BYTES, Problem, problems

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
