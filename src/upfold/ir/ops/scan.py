"""Counting, and running sums and products."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from upfold.ir.access import Access, Whole, in_place
from upfold.ir.conditions import Requirements
from upfold.ir.dims import Dims
from upfold.ir.ops.base import Op, Permutation
from upfold.ir.ops.indexing import require_arithmetic
from upfold.ir.values import Type, Value
from upfold.support.errors import Unsupported
from upfold.support.types import Array


@dataclass(frozen=True)
class Iota(Op):
    """0, 1, 2 and so on in int64, for each element of a list. The elements themselves are not read."""

    converts = False

    def infer(self, require: Requirements, *inputs: Value) -> list[Type]:
        return [Type("int64", inputs[0].shape)]

    def access(self, *shapes: Dims) -> list[Access]:
        return [(Whole("it counts from the start of the axis"),)]

    def evaluate(self, *arrays: Array) -> list[Array]:
        return [np.arange(len(arrays[0]))]


@dataclass(frozen=True)
class Scan(Op):
    """Sums of float32 are taken with about twice its precision. Integers are exact, and wrap around."""

    axis: int
    operation: Literal["add", "multiply"] = "add"
    exclusive: bool = False  # whether each result leaves out its own element
    reverse: bool = False

    def infer(self, require: Requirements, *inputs: Value) -> list[Type]:
        require_arithmetic(inputs[0])
        if inputs[0].dtype == "bool":
            raise Unsupported("running totals of type bool")
        return [Type(inputs[0].dtype, inputs[0].shape)]

    def access(self, *shapes: Dims) -> list[Access]:
        return [in_place(len(shapes[0]), {self.axis: Whole("it keeps a running total along the axis")})]

    def evaluate(self, *arrays: Array) -> list[Array]:
        function, step = getattr(np, self.operation), -1 if self.reverse else 1
        x = np.moveaxis(arrays[0], self.axis, 0)[::step]
        totals = function.accumulate(x, dtype=x.dtype if x.dtype.kind in "iu" else np.float64)
        if self.exclusive:
            totals = np.concatenate([np.full_like(totals[:1], function.identity), totals[:-1]])
        return [np.moveaxis(totals[::step], 0, self.axis)]

    def permuted(self, order: Permutation) -> Op:
        return replace(self, axis=order.index(self.axis))

    @property
    def neutral(self) -> int:
        return int(self.operation == "multiply")
