"""Any function of a byte, as a table."""

from dataclasses import dataclass

import numpy as np

from upfold.ir.access import Access, Whole, in_place
from upfold.ir.conditions import Requirements
from upfold.ir.dims import Dims
from upfold.ir.ops.base import Op, Permutation
from upfold.ir.values import Type, Value
from upfold.support.types import Array


@dataclass(frozen=True)
class LookUp(Op):
    """`table[x]`, with the bits of `x` read as uint8. Both are 8-bit, and the table has 256 entries."""

    converts = False

    def infer(self, require: Requirements, *inputs: Value) -> list[Type]:
        x, table = inputs
        require.same_shape(table.shape, (256,), "a table must have 256 entries, got shape {}", table.shape)
        return [Type(table.dtype, x.shape)]

    def access(self, *shapes: Dims) -> list[Access]:
        return [in_place(len(shapes[0])), (Whole("it looks values up along the axis"),)]

    def evaluate(self, *arrays: Array) -> list[Array]:
        x, table = arrays
        return [np.asarray(table[x.view(np.uint8)])]

    def permuted(self, order: Permutation) -> Op:
        return self
