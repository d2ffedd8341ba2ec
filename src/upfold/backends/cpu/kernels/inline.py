"""An operator's own expressions, whose numbers are part of a kernel's code."""

from collections.abc import Sequence

from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.kernels.formula import compile_formula
from upfold.backends.cpu.llvm.values import Number
from upfold.ir.expr.core import Expr


def evaluate_inline(k: Builder, expr: Expr, operands: Sequence[Number]) -> Number:
    formula, scalars = compile_formula(expr, kinds=())
    return formula.evaluate(k, dict(enumerate(operands)), [k.constant(value) for value in scalars])
