"""The kernels that make or follow positions, on every instruction set."""

import pytest
from forcing import forcing_boxes
from generated import kernels_of_graph
from instruction_sets import INSTRUCTION_SETS, LINUX, using
from object_files import undefined_symbols
from position_samples import check_sample, sample

from upfold.backends.cpu import program
from upfold.backends.cpu.codegen.jit import compile_object
from upfold.backends.cpu.isa import ALL_SETS

TYPES = ["float32", "float16", "int64"]
# The others differ only in their products.
PLAIN_SETS = ["portable", "avx2", "avx512", "neon"]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("name", [name for name in PLAIN_SETS if name in INSTRUCTION_SETS])
def test_values(name, dtype):
    with using(name):
        check_sample(program.Program, dtype)


@pytest.mark.parametrize("seed", range(6))
def test_any_boxes(seed):
    with forcing_boxes(seed=seed):
        check_sample(program.Program)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    "isa",
    [isa for isa in ALL_SETS if isa.architecture == "aarch64" and isa.name in PLAIN_SETS],
    ids=lambda isa: isa.name,
)
def test_arm_kernels_call_no_library(isa, dtype):
    for kernel in kernels_of_graph(sample(dtype)[0], isa, (21,)):
        assert not undefined_symbols(compile_object(isa, kernel, LINUX)), kernel
