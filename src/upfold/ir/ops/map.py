"""An expression applied to every element."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from upfold.ir.access import Access, broadcasting
from upfold.ir.conditions import Requirements
from upfold.ir.dims import Dims, broadcast
from upfold.ir.expr.core import Expr
from upfold.ir.expr.evaluate import evaluate
from upfold.ir.ops.base import Op, Permutation
from upfold.ir.values import Type, Value
from upfold.support.types import Array


@dataclass(frozen=True)
class Map(Op):
    """All inputs have the same rank, and axes of size 1 broadcast."""

    expr: Expr

    def infer(self, require: Requirements, *inputs: Value) -> list[Type]:
        return [Type(inputs[0].dtype, broadcast_shapes(require, [x.shape for x in inputs]))]

    def access(self, *shapes: Dims) -> list[Access]:
        return list(map(broadcasting, shapes))

    def evaluate(self, *arrays: Array) -> list[Array]:
        shape = np.broadcast_shapes(*(array.shape for array in arrays))
        return [np.broadcast_to(evaluate(self.expr, arrays), shape)]

    def permuted(self, order: Permutation) -> Op:
        return self


def broadcast_shapes(require: Requirements, shapes: Sequence[Dims]) -> Dims:
    """Of one rank."""

    def merge(first: Dims, second: Dims) -> Dims:
        if first == second:
            return first
        result = tuple([broadcast(a, b) for a, b in zip(first, second, strict=True)])
        for size, to in zip(first + second, result + result, strict=True):
            require.broadcasts(size, to, "shapes {} and {} cannot be broadcast together", first, second)
        return result

    return reduce(merge, shapes)
