"""Operators that follow positions along an axis, and the one that checks a model's indices for them."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from upfold.ir.access import Access, Whole, broadcasting, in_place
from upfold.ir.conditions import Requirements
from upfold.ir.dims import Dims, Size, less, maximum, product
from upfold.ir.expr import functions
from upfold.ir.expr.core import Expr, Operand
from upfold.ir.ops.base import Op, Permutation, with_item
from upfold.ir.ops.map import broadcast_shapes
from upfold.ir.values import Type, Value
from upfold.support.errors import Error, Unsupported
from upfold.support.types import CODED_TYPES, Array, compute_type

# What becomes of a value and its update.
Reduction = Literal["replace", "add", "multiply", "maximum", "minimum"]
_COMBINE: dict[Reduction, Callable[[Expr, Expr], Expr]] = {
    "add": operator.add,
    "multiply": operator.mul,
    "maximum": functions.maximum,
    "minimum": functions.minimum,
}


@dataclass(frozen=True)
class CheckIndex(Op):
    """Turns indices into positions in `[0, size)`. Any that is out of range ends the run with an `Error`.

    The inputs are the indices and the size, which is one int64 of the same rank.
    """

    from_end: bool  # whether negative indices count from the end, and are not out of range
    converts = False
    complaint: ClassVar[str] = "an index is out of range: it must lie in [{}, {}), got {}"

    def infer(self, require: Requirements, *inputs: Value) -> list[Type]:
        return [Type("int64", inputs[0].shape)]

    def access(self, *shapes: Dims) -> list[Access]:
        return [in_place(len(shapes[0])), broadcasting(shapes[1])]

    def evaluate(self, *arrays: Array) -> list[Array]:
        indices, size = arrays[0].astype(np.int64), arrays[1].item()
        least = -size if self.from_end else 0
        if (wrong := indices[(indices < least) | (indices >= size)]).size:
            raise Error(self.complaint.format(least, size, wrong[0]))
        return [indices + size * (indices < 0)]

    def permuted(self, order: Permutation) -> Op:
        return self


@dataclass(frozen=True)
class Gather(Op):
    """NumPy's `take_along_axis`. The inputs are the values and the positions, of one rank.

    Along the other axes they broadcast. Positions are int32 or int64, and any that is off the axis stands for
    the last.
    """

    axis: int

    def infer(self, require: Requirements, *inputs: Value) -> list[Type]:
        x, positions = inputs
        shape = broadcast_shapes(require, [with_item(x.shape, self.axis, 1), positions.shape])
        _require_room(require, x, self.axis, shape)
        return [Type(x.dtype, shape)]

    def access(self, *shapes: Dims) -> list[Access]:
        x, positions = map(broadcasting, shapes)
        return [with_item(x, self.axis, Whole("it looks values up along the axis")), positions]

    def evaluate(self, *arrays: Array) -> list[Array]:
        x, positions = arrays
        positions = _held(positions, x.shape[self.axis])
        if positions.size == positions.shape[self.axis]:  # several times faster
            return [x.take(positions.ravel(), self.axis)]
        return [np.take_along_axis(x, positions, self.axis)]

    def permuted(self, order: Permutation) -> Op:
        return Gather(order.index(self.axis))


@dataclass(frozen=True)
class Scatter(Op):
    """The values, with updates applied one after the other. The inputs are values, positions and updates.

    The positions are as `Gather`'s, and broadcast to the updates. Along the other axes, those have the
    values' sizes or less.
    """

    axis: int
    reduction: Reduction = "replace"

    def infer(self, require: Requirements, *inputs: Value) -> list[Type]:
        x, positions, updates = inputs
        if self.reduction != "replace":
            require_arithmetic(x)
        message = "updates of shape {} do not suit indices of shape {} and values of shape {}"
        complaint = (message, updates.shape, positions.shape, x.shape)
        for axis, size in enumerate(updates.shape):
            require.broadcasts(positions.shape[axis], size, *complaint)
            if axis != self.axis:
                require.at_least(x.shape[axis], size, *complaint)
        _require_room(require, x, self.axis, updates.shape)
        return [Type(x.dtype, x.shape)]

    def access(self, *shapes: Dims) -> list[Access]:
        x, *others = shapes
        whole = Whole("it scatters values along the axis")
        # Where the updates are fewer, what a piece would hold of them is not the start of the axis.
        aligned = [axis != self.axis and size == others[1][axis] for axis, size in enumerate(x)]
        mixed = {axis: whole for axis, follows in enumerate(aligned) if not follows}
        return [
            tuple([mixed.get(axis, read) for axis, read in enumerate(broadcasting(shape))])
            for shape in shapes
        ]

    def evaluate(self, *arrays: Array) -> list[Array]:
        x, positions, updates = arrays
        places = with_item(
            np.indices(updates.shape, sparse=True), self.axis, _held(positions, x.shape[self.axis])
        )
        places = tuple([np.broadcast_to(place, updates.shape).ravel() for place in places])
        result = np.array(x)
        if self.reduction == "replace":
            result[places] = updates.ravel()
        else:
            getattr(np, self.reduction).at(result, places, updates.ravel())
        return [result]

    def terms(self, *shapes: Dims) -> Size:
        return 1 + shapes[2][self.axis] // maximum(shapes[0][self.axis], 1)

    def permuted(self, order: Permutation) -> Op:
        return Scatter(order.index(self.axis), self.reduction)


def combined(reduction: Reduction, dtype: str) -> Expr:
    """Of a value and its update."""
    return _COMBINE[reduction](*(Operand(index, compute_type(dtype)) for index in range(2)))


def require_arithmetic(x: Value) -> None:
    if x.dtype in CODED_TYPES:
        raise Unsupported(f"type {x.dtype}")


def _require_room(require: Requirements, x: Value, axis: int, reached: Dims) -> None:
    message = "an index is out of range: axis {} of shape {} is empty"
    require.at_least(x.shape[axis], less(0, product(reached)), message, axis, x.shape)


def _held(positions: Array, size: int) -> Array:
    return np.where((positions >= 0) & (positions < size), positions, size - 1)
