"""Sums of many terms."""

from upfold.backends.gpu.codegen.builder import Builder
from upfold.backends.gpu.codegen.values import Value, is_finite, number, select

# Each term may lose 2^-24 of a plain sum, as after one large value. This many stay within the promised 1e-4.
LONGEST_PLAIN_SUM = 1280


class CompensatedSum:
    """Adds to the variable `total`, and gathers what each addition rounds away."""

    def __init__(self, k: Builder, total: Value) -> None:
        self._k, self.total, self._lost = k, total, k.variable(number(0))

    def add(self, term: Value) -> None:
        k = self._k
        term, before = k.let(term), k.variable(self.total)
        k.set(self.total, before + term)
        k.set(self._lost, self._lost + (term - (self.total - before)))

    def result(self) -> Value:
        return self._k.let(select(is_finite(self._lost), self.total + self._lost, self.total))


class IntegerSum:
    """Of floats that are whole numbers."""

    def __init__(self, k: Builder) -> None:
        self._k, self._total = k, k.variable(Value("0", "int"))

    def add(self, term: Value) -> None:
        self._k.set(self._total, self._total + term.to("int"))

    def result(self) -> Value:
        return self._total
