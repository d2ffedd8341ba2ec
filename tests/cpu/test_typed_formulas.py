"""LLVM turns some operations on wide types into library calls, which no kernel may make."""

import pytest
from instruction_sets import LINUX
from object_files import undefined_symbols

from upfold.backends.axes import NCHW
from upfold.backends.cpu.codegen.jit import compile_object
from upfold.backends.cpu.isa import ALL_SETS
from upfold.backends.cpu.kernels.elementwise import Map
from upfold.backends.cpu.kernels.formula import compile_formula
from upfold.backends.cpu.kernels.kernel import TypedKernel
from upfold.ir.expr import arithmetic, functions, trigonometry
from upfold.ir.expr.core import Operand, convert
from upfold.support.types import compute_type

# The others only add instructions for products.
SETS = [isa for isa in ALL_SETS if isa.name in ("avx512", "avx2", "neon", "portable")]


@pytest.mark.parametrize("isa", SETS, ids=lambda isa: f"{isa.architecture} {isa.name}")
@pytest.mark.parametrize("dtype", ["int8", "uint32", "int64", "uint64", "float32", "float64"])
def test_they_call_no_library(isa, dtype):
    x, y = (Operand(index, compute_type(dtype)) for index in range(2))
    expr = arithmetic.floor_divide(x, y) if x.is_float else arithmetic.shift_left(arithmetic.mod(x, y), y)
    if dtype == "float32":
        expr = trigonometry.sin(expr)
    elif dtype != "int8":
        rounded = functions.floor(functions.sqrt(convert(expr, "float64")))
        expr = convert(rounded, x.type) + convert(convert(x, "float32"), x.type)
    kernel = Map(NCHW, compile_formula(expr, ("full", "repeated"))[0])
    assert not undefined_symbols(compile_object(isa, TypedKernel(kernel, dtype, (dtype, dtype)), LINUX))
