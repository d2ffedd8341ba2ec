"""The positions of the largest or least values along an axis."""

from dataclasses import dataclass, replace

import numpy as np

from upfold.ir.access import Access, Whole, in_place
from upfold.ir.conditions import Requirements
from upfold.ir.dims import Dims, Size, maximum
from upfold.ir.ops.base import Op, Permutation, with_item
from upfold.ir.ops.indexing import require_arithmetic
from upfold.ir.values import Type, Value
from upfold.support.integers import ceil_div
from upfold.support.types import Array

_LONGEST_AXIS = 2**31 - 1  # kernels keep positions in 32 bits


@dataclass(frozen=True)
class Ranking:
    """Which of two values comes first. Zeros of either sign are equal, and so are all NaNs."""

    descending: bool
    nan_first: bool
    last_first: bool = False  # among equal values


@dataclass(frozen=True)
class ArgSort(Op):
    """The positions of the first `count` values by the ranking, in its order."""

    axis: int
    count: Size
    ranking: Ranking

    def infer(self, require: Requirements, *inputs: Value) -> list[Type]:
        (x,) = inputs
        require_arithmetic(x)
        complaint = ("cannot pick {} of the values along axis {} of shape {}", self.count, self.axis, x.shape)
        require.at_least(self.count, 0, *complaint)
        require.at_least(x.shape[self.axis], self.count, *complaint)
        require.limit(
            _LONGEST_AXIS, x.shape[self.axis], "axis {} of shape {} is too long", self.axis, x.shape
        )
        return [Type("int64", with_item(x.shape, self.axis, self.count))]

    def access(self, *shapes: Dims) -> list[Access]:
        return [in_place(len(shapes[0]), {self.axis: Whole("it ranks the values along the whole axis")})]

    def evaluate(self, *arrays: Array) -> list[Array]:
        x, ranking = np.moveaxis(arrays[0], self.axis, -1), self.ranking
        keys = x if not ranking.descending else ~x if x.dtype.kind in "iub" else -x
        ties = np.broadcast_to(np.arange(x.shape[-1]) * (-1 if ranking.last_first else 1), x.shape)
        order = np.lexsort((ties, keys, (x != x) != ranking.nan_first))
        return [np.moveaxis(order[..., : self.count], -1, self.axis)]

    def terms(self, *shapes: Dims) -> Size:
        return ceil_div(shapes[0][self.axis], maximum(self.count, 1))

    def permuted(self, order: Permutation) -> Op:
        return replace(self, axis=order.index(self.axis))
