"""The kernels that make or follow positions, on every instruction set."""

from unittest import mock

import pytest
from forcing import forcing_boxes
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
    graph, arrays = sample(dtype)
    with mock.patch.object(program, "select_isa", lambda: isa):
        executable = (
            program.Program(graph)._compiled(graph.signature.bind([x.shape for x in arrays], [21])).executable
        )
    for kernel in {call.kernel for step in executable.steps for call in step.calls}:
        assert not undefined_symbols(compile_object(isa, kernel, LINUX)), kernel
