"""Matrix products."""

from dataclasses import dataclass

import numpy as np

from upfold.ir.access import Access, Follows, Whole, broadcasting
from upfold.ir.conditions import Requirements
from upfold.ir.dims import Dims, Size
from upfold.ir.ops.base import Op
from upfold.ir.ops.map import broadcast_shapes
from upfold.ir.values import Type, Value
from upfold.support.types import Array


@dataclass(frozen=True)
class Dot(Op):
    """(*batch, rows, depth) by (*batch, depth, columns), of one rank. Batch axes of size 1 broadcast.

    An integer product takes int16 tensors of 8-bit values less their zero points, and gives exact int32 sums.
    """

    def infer(self, require: Requirements, *inputs: Value) -> list[Type]:
        a, b = inputs
        require.equal(a.shape[-1], b.shape[-2], "cannot multiply shapes {} and {}", a.shape, b.shape)
        batch = broadcast_shapes(require, [a.shape[:-2], b.shape[:-2]])
        return [Type("int32" if a.dtype == "int16" else a.dtype, (*batch, a.shape[-2], b.shape[-1]))]

    def access(self, *shapes: Dims) -> list[Access]:
        (a, b), summed = shapes, Whole("it sums products along the axis")
        return [
            (*broadcasting(a[:-2]), Follows(len(a) - 2), summed),
            (*broadcasting(b[:-2]), summed, Follows(len(b) - 1)),
        ]

    def evaluate(self, *arrays: Array) -> list[Array]:
        a, b = arrays
        total = np.float64 if a.dtype.kind == "f" else np.promote_types(a.dtype, np.int32)
        return [np.matmul(a, b, dtype=total)]

    def terms(self, *shapes: Dims) -> Size:
        return shapes[0][-1]
