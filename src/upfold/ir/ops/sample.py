"""Interpolates a tensor at computed coordinates."""

from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Literal

import numpy as np

from upfold.ir.access import Access, Whole, broadcasting
from upfold.ir.conditions import Requirements
from upfold.ir.dims import Dims, Size
from upfold.ir.expr.core import Expr, Operand, Scalar, apply, at_least, at_most, where_less
from upfold.ir.expr.evaluate import evaluate
from upfold.ir.ops.base import Op
from upfold.ir.ops.map import broadcast_shapes
from upfold.ir.values import Type, Value
from upfold.support.errors import Unsupported
from upfold.support.types import MAX_RANK, Array

Interpolation = Literal["nearest", "linear", "cubic"]
Padding = Literal["zeros", "border", "reflection"]
# With "centers", -1 and 1 are the middles of the outermost pixels, and with "edges" their outer edges.
Units = Literal["pixels", "centers", "edges"]

_LONGEST_AXIS = 2**23  # float32 holds the positions along it, and the halves between them
_MOST_TAPS = 4
_CUBIC_SLOPE = -0.75  # as in PyTorch and ONNX


@dataclass(frozen=True)
class Sample(Op):
    """The inputs are (batch, channels, *spatial), and then the coordinates along each spatial axis.

    Those have one rank with it and one channel. They broadcast to the result's batch and spatial sizes.
    """

    interpolation: Interpolation
    padding: Padding
    units: Units
    channels_first = True

    def infer(self, require: Requirements, *inputs: Value) -> list[Type]:
        x, *coordinates = inputs
        if x.rank > MAX_RANK:
            raise Unsupported(f"more than {MAX_RANK} axes")
        for value in inputs:
            if value.dtype not in ("float32", "float16"):
                raise Unsupported(f"type {value.dtype}")
        for size in x.shape[2:]:
            require.at_least(size, 1, "cannot sample from the empty shape {}", x.shape)
            require.limit(_LONGEST_AXIS, size, "shape {} is too large to sample from", x.shape)
        planes = (*x.shape[:2], *[1] * (x.rank - 2))
        return [Type(x.dtype, broadcast_shapes(require, [planes, *(along.shape for along in coordinates)]))]

    def access(self, *shapes: Dims) -> list[Access]:
        x, *coordinates = map(broadcasting, shapes)
        return [(*x[:2], *[Whole("it samples anywhere along the axis")] * len(coordinates)), *coordinates]

    def evaluate(self, *arrays: Array) -> list[Array]:
        x, *coordinates = arrays
        along_axes = [
            [[evaluate(part, [along, size]) for part in tap] for tap in self.taps()]
            for along, size in zip(coordinates, x.shape[2:], strict=True)
        ]
        planes = np.ix_(*map(np.arange, x.shape))[:2]
        total = np.zeros((), np.float64)
        for taps in product(*along_axes):
            positions, weights = ([tap[i] for tap in taps] for i in range(2))
            values = x[*planes, *(position.astype(np.intp) for position in positions)]
            total = total + np.where(reduce(np.minimum, positions) < 0, 0, values) * reduce(
                np.multiply, weights
            )
        return [total]

    def terms(self, *shapes: Dims) -> Size:
        return int(len(self.taps()) ** (len(shapes) - 1))

    def taps(self) -> list[tuple[Expr, Expr]]:
        """Along any one axis, each tap's position and weight, of the coordinate and the axis's size.

        Whatever the coordinate, a position is on the axis, or else -1, where a zero is read.
        """
        size = Operand(1)
        pixel = self._in_pixels(Operand(0), size)
        if self.padding != "reflection":  # so that an infinity has weights
            pixel = at_most(at_least(pixel, -_MOST_TAPS), size + _MOST_TAPS)
        if self.interpolation == "nearest":
            return [(self._position(apply("round", self._padded(pixel, size)), size), Scalar(1.0))]
        if self.interpolation == "linear":
            first = apply("floor", pixel := self._padded(pixel, size))
            # On a pixel's middle nothing else is read, not even a NaN. The formats' grids do read it.
            second = where_less(first, pixel, first + 1, -1) if self.units == "pixels" else first + 1
            return [
                (self._position(first, size), first + 1 - pixel),
                (self._position(second, size), pixel - first),
            ]
        t = pixel - (first := apply("floor", pixel))
        weights = [_far(t + 1), _near(t), _near(1 - t), _far(2 - t)]
        return [
            (self._position(self._padded(first + i, size), size), weight)
            for i, weight in enumerate(weights, -1)
        ]

    def _in_pixels(self, at: Expr, size: Expr) -> Expr:
        if self.units == "centers":
            return apply("settled", (at + 1) * 0.5 * (size - 1))
        if self.units == "edges":
            return apply("settled", (apply("settled", (at + 1) * size) - 1) * 0.5)
        return at

    def _padded(self, pixel: Expr, size: Expr) -> Expr:
        if self.padding == "reflection":
            margin = 0.5 * (self.units != "centers")
            period = at_least(size - (1 - 2 * margin), 1) * 2
            distance = apply("abs", pixel + margin)
            pixel = apply("abs", distance - apply("round", distance / period) * period) - margin
        return pixel if self.padding == "zeros" else at_most(at_least(pixel, 0), size - 1)

    def _position(self, pixel: Expr, size: Expr) -> Expr:
        return where_less(pixel, size, at_least(pixel, -1), -1)


def _near(distance: Expr) -> Expr:
    return (distance * (_CUBIC_SLOPE + 2) - (_CUBIC_SLOPE + 3)) * distance * distance + 1


def _far(distance: Expr) -> Expr:
    return (distance - 1) * (distance - 2) * (distance - 2) * _CUBIC_SLOPE
