"""What the compiler makes of the kernels, for each instruction set."""

import re

import pytest
from instruction_sets import INSTRUCTION_SETS

from upfold.backends.cpu.codegen.jit import assembly
from upfold.backends.cpu.isa import available_sets
from upfold.backends.cpu.kernels.arithmetic import Arithmetic
from upfold.backends.cpu.kernels.direct import Direct
from upfold.backends.cpu.kernels.elementwise import Map
from upfold.backends.cpu.kernels.formula import Formula, compile_formula
from upfold.backends.cpu.kernels.kernel import PLANAR, TypedKernel
from upfold.backends.cpu.lowering.tiles import best_tile
from upfold.backends.cpu.target import host_target
from upfold.expr import functions
from upfold.expr.core import Operand, apply

PRODUCTS = {Arithmetic.FLOATS: "fmadd|mulps", Arithmetic.PAIRS: "pmaddwd|dpwssd", Arithmetic.QUADS: "dpbusd"}


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
@pytest.mark.parametrize("dtype", ["float32", "float16", "uint8", "int64"])
def test_kernels_call_no_library(name, dtype):
    x = Operand(0)
    expr = apply("round", functions.gelu(x) + functions.log(x) + functions.sigmoid(functions.sqrt(x)))
    kernel = TypedKernel(Map(PLANAR, compile_formula(expr, ("full",))[0]), dtype, (dtype,))
    assert not re.search(r"^\s+call", assembly(available_sets()[name], kernel), re.MULTILINE)


@pytest.mark.parametrize("name", [name for name in INSTRUCTION_SETS if name != "portable"])
@pytest.mark.parametrize("columns", [24, 48, 256])
def test_inner_loop_keeps_its_tile_in_registers(name, columns):
    isa = available_sets()[name]
    for arithmetic in [a for a in Arithmetic if a.is_supported(isa)]:
        tile = best_tile(64, 1, columns, 64, arithmetic, host_target(isa))
        kernel = TypedKernel(Direct(tile, Formula(), False), arithmetic.sum_dtype, (arithmetic.input_dtype,))
        blocks = re.split(r"^\.LBB\w+:|^\s+j\w+\s.*$", assembly(isa, kernel), flags=re.MULTILINE)
        (loop,) = (block for block in blocks if re.search(PRODUCTS[arithmetic], block))
        assert len(re.findall(PRODUCTS[arithmetic], loop)) == tile.rows * tile.vectors
        assert not re.search(r"mm.*\(%rsp\)|\(%rsp\).*mm", loop)
