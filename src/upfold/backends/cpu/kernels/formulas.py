"""Several float32 formulas in one kernel. Their scalars follow each other."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.kernels.formula import Formula
from upfold.backends.cpu.llvm.emitter import FLOAT
from upfold.backends.cpu.llvm.values import Float, Number, Pointer


class Bound(NamedTuple):
    formula: Formula
    scalars: Pointer

    def loaded(self, k: Builder) -> Callable[..., Float]:
        """A function of the operands. Call this before a loop, and the result inside it."""
        scalars = self.formula.load_scalars(k, self.scalars)

        def evaluate(*operands: Number) -> Float:
            return self.formula.evaluate(k, dict(enumerate(operands)), scalars).to_float()

        return evaluate


def bind(formulas: Sequence[Formula], scalars: Pointer) -> Iterator[Bound]:
    for formula in formulas:
        yield Bound(formula, scalars)
        scalars += FLOAT * sum(step.name == "scalar" for step in formula.steps)
