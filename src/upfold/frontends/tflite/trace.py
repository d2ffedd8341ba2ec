"""One step of a loop, as primitives, and the part of it that can be computed for all steps at once.

A step's tensors are taken as matrices, of the batch by some features, with any axes of size 1 among them.
"""

from typing import NamedTuple

from upfold.ir.builder import Builder
from upfold.ir.composites.products import matmul
from upfold.ir.dims import Dim, Size
from upfold.ir.free_sizes import depends_on
from upfold.ir.graph import Node
from upfold.ir.ops.concat import Concat
from upfold.ir.ops.conv import Conv, Filter
from upfold.ir.ops.map import Map
from upfold.ir.ops.view import Broadcast, Reshape, Slice, Transpose
from upfold.ir.values import Value, constant
from upfold.support.types import Array


class NotACell(Exception):
    """The step has another form than a recurrent cell's."""


class Matrix(NamedTuple):
    value: Value
    axis: int  # of its features

    @property
    def width(self) -> Size:
        return self.value.shape[self.axis]

    @property
    def batch(self) -> Size:
        sizes = [size for axis, size in enumerate(self.value.shape) if size != 1 and axis != self.axis]
        if len(sizes) > 1:
            raise NotACell
        return sizes[0] if sizes else 1


class Trace:
    """`initial` has the loop's value for each input of the step, whose nodes are those of `apart`."""

    def __init__(
        self, b: Builder, apart: Builder, step: Dim, count: Size, initial: dict[Value, Value]
    ) -> None:
        self.builder, self.apart, self.count, self.initial = b, apart, count, initial
        self._step = step
        self._swept: dict[Matrix, Value] = {}

    def source(self, x: Matrix) -> Matrix:
        """The same matrix before any transposes and reshapes."""
        while (node := self.apart.producer(x.value)) and isinstance(node.op, Transpose | Reshape):
            before = node.inputs[0]
            x = Matrix(
                before, node.op.order[x.axis] if isinstance(node.op, Transpose) else _axis_in(before, x)
            )
        return x

    def row_written(self, x: Value, after: Value) -> Value | None:
        """If `after` is `x` with this step's row replaced, the new row."""
        node, step = self.apart.producer(after), self._step
        if (
            not node
            or node.op != Concat(0)
            or len(node.inputs) != 3
            or not x.shape[0] == after.shape[0] == self.count
        ):
            return None
        ends = [(end.op, *end.inputs) for part in node.inputs[::2] if (end := self.apart.producer(part))]
        around = [(Slice(0, 0, step), x), (Slice(0, step + 1, self.count - step - 1), x)]
        return node.inputs[1] if ends == around else None

    def swept(self, x: Matrix) -> Value:
        """One that does not depend on the state, as (steps, batch, features). Axes of size 1 broadcast."""
        if (x := self.source(x)) not in self._swept:
            self._swept[x] = self._sweep(x)
        return self._swept[x]

    def _sweep(self, x: Matrix) -> Value:
        b = self.builder
        if not (node := self.apart.producer(x.value)):
            return self._laid_out(self._outside(x.value), x)
        first = Matrix(node.inputs[0], x.axis)
        match node.op:
            case Slice(axis, start, 1) if depends_on(start, [self._step]):
                direction = -1 if depends_on(start - self._step, [self._step]) else 1
                if depends_on(origin := start - direction * self._step, [self._step]):
                    raise NotACell
                return self._laid_out(
                    b.slice(self._outside(first.value), axis, origin, self.count, direction), x, axis
                )
            case Slice(x.axis, int(start), int(count), step):
                return b.slice(self.swept(first), 2, start, count, step)
            case Broadcast() if not depends_on(node.op, [self._step]):
                return b.broadcast(narrow := self.swept(first), (narrow.shape[0], x.batch, x.width))
            case Map():
                inputs = [self.swept(Matrix(value, x.axis)) for value in node.inputs]
                return b.add(node.op, *inputs, dtype=x.value.dtype)
            case Conv():
                weight, bias = product_weights(node, x)
                return matmul(b, self.swept(first), constant(weight.T), bias)
        raise NotACell

    def _outside(self, x: Value) -> Value:
        """The loop's value for one that is the same in every step."""
        if x.is_constant or (x.is_known and not depends_on(tuple(x.array.flat), [self._step])):
            return x
        if x.is_known or x not in self.initial:
            raise NotACell
        return self.initial[x]

    def _laid_out(self, whole: Value, x: Matrix, steps_axis: int | None = None) -> Value:
        order = sorted(range(whole.rank), key=lambda axis: (axis != steps_axis, axis == x.axis))
        steps = 1 if steps_axis is None else self.count
        return self.builder.reshape(self.builder.transpose(whole, order), (steps, x.batch, x.width))


def product_weights(node: Node, result: Matrix) -> tuple[Array, Array | None]:
    """The (outputs, inputs) weights and the bias of a convolution that is a matrix product."""
    assert isinstance(node.op, Conv)
    conv = Filter(node.op, *node.inputs[1:])
    if not node.op.is_pointwise or node.op.groups > 1 or conv.integer or result.axis != 1:
        raise NotACell
    return conv.weight.reshape(conv.weight.shape[:2]), conv.bias


def _axis_in(before: Value, x: Matrix) -> int:
    """Where the features are before a reshape that only adds or drops axes of size 1."""
    old, new = ([axis for axis, size in enumerate(v.shape) if size != 1] for v in (before, x.value))
    if [before.shape[axis] for axis in old] != [x.value.shape[axis] for axis in new]:
        raise NotACell
    if x.axis in new:
        return old[new.index(x.axis)]
    if not (units := [axis for axis in range(before.rank) if axis not in old]):
        raise NotACell
    return units[-1]
