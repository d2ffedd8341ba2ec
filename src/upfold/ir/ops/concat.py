"""Joins tensors along an axis."""

from dataclasses import dataclass

import numpy as np

from upfold.ir.access import Access, Whole, in_place
from upfold.ir.conditions import Requirements
from upfold.ir.dims import Dims
from upfold.ir.ops.base import Op, Permutation, with_item
from upfold.ir.values import Type, Value
from upfold.support.types import Array


@dataclass(frozen=True)
class Concat(Op):
    axis: int
    moves = True

    def infer(self, require: Requirements, *inputs: Value) -> list[Type]:
        shapes = [x.shape for x in inputs]
        first, *others = (with_item(shape, self.axis, 0) for shape in shapes)
        for shape, other in zip(shapes[1:], others, strict=True):
            message = "shapes {}, {} cannot be joined along axis {}"
            require.same_shape(first, other, message, shapes[0], shape, self.axis)
        # A number says more than a symbol that must equal it.
        agreed = [
            next((n for n in sizes if isinstance(n, int)), sizes[0]) for sizes in zip(*shapes, strict=True)
        ]
        return [Type(inputs[0].dtype, with_item(agreed, self.axis, sum(s[self.axis] for s in shapes)))]

    def access(self, *shapes: Dims) -> list[Access]:
        return [in_place(len(shapes[0]), {self.axis: Whole("it joins tensors along the axis")})] * len(shapes)

    def evaluate(self, *arrays: Array) -> list[Array]:
        return [np.concatenate(arrays, self.axis)]

    def permuted(self, order: Permutation) -> Op:
        return Concat(order.index(self.axis))
