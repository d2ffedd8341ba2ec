"""Follows positions along an axis."""

from dataclasses import dataclass

import numpy as np

from upfold.ir.access import Access, Follows, Whole
from upfold.ir.conditions import Requirements
from upfold.ir.dims import Dims
from upfold.ir.ops.base import Op, Permutation
from upfold.ir.values import Type, Value
from upfold.support.types import Array


@dataclass(frozen=True)
class Gather(Op):
    """`table[positions]`. The inputs are the positions, and then a table of one axis.

    Positions of the types uint8 and int8 count from their type's least value. Any outside the table is moved
    to its nearer end.
    """

    def infer(self, require: Requirements, *inputs: Value) -> list[Type]:
        positions, table = inputs
        complaint = ("a table must have one axis and not be empty, got shape {}", table.shape)
        require.equal(table.rank, 1, *complaint)
        require.at_least(table.shape[0], 1, *complaint)
        return [Type(table.dtype, positions.shape)]

    def access(self, *shapes: Dims) -> list[Access]:
        return [tuple(map(Follows, range(len(shapes[0])))), (Whole("it looks values up along the axis"),)]

    def evaluate(self, *arrays: Array) -> list[Array]:
        positions, table = arrays
        first = -128 if positions.dtype == np.int8 else 0
        return [np.asarray(table.take(positions.astype(np.int64) - first, mode="clip"))]

    def permuted(self, order: Permutation) -> Op:
        return self
