"""Maxima and means, over sliding windows or whole axes."""

from dataclasses import dataclass
from typing import Literal

from upfold.ir.ops.window import Window, output_sizes
from upfold.support.errors import Error
from upfold.support.types import Shape

Statistic = Literal["max", "mean"]
# Up to this many terms, a plain float32 sum errs by a few roundings. Longer ones get more precision.
MOST_PLAIN_TERMS = 64


@dataclass(frozen=True)
class Pool:
    statistic: Statistic
    windows: tuple[Window, ...]
    count_padding: bool = False  # whether a mean's divisor includes padded positions

    def output_shape(self, *shapes: Shape) -> Shape:
        return (*shapes[0][:2], *output_sizes(self.windows, shapes[0]))


@dataclass(frozen=True)
class Reduce:
    """Reduces spatial `axes` (2 and up) to size 1."""

    statistic: Statistic
    axes: tuple[int, ...]

    def output_shape(self, *shapes: Shape) -> Shape:
        shape = list(shapes[0])
        for axis in self.axes:
            if shape[axis] == 0:
                raise Error(f"cannot take the {self.statistic} over an empty axis of shape {shapes[0]}")
            shape[axis] = 1
        return tuple(shape)
