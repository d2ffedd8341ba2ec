"""Operators that move values without changing them."""

from dataclasses import dataclass
from math import prod
from typing import Literal

import numpy as np

from upfold.support.errors import Error
from upfold.support.types import Array, Layout, Shape, from_channels_first


@dataclass(frozen=True)
class Copy:
    def output_shape(self, *shapes: Shape) -> Shape:
        return shapes[0]


@dataclass(frozen=True)
class Concat:
    axis: int  # not negative

    def output_shape(self, *shapes: Shape) -> Shape:
        head, tail = shapes[0][: self.axis], shapes[0][self.axis + 1 :]
        if any(s[: self.axis] != head or s[self.axis + 1 :] != tail for s in shapes):
            raise Error(f"shapes {', '.join(map(str, shapes))} cannot be joined along axis {self.axis}")
        return (*head, sum(s[self.axis] for s in shapes), *tail)


@dataclass(frozen=True)
class Part:
    """A range of the first input along `axis`. It is not copied, so it cannot be a graph's output.

    The second input holds no values: its shape gives the range. One schedule and one set of packed weights
    then serve every range, as they serve every size.
    """

    axis: int

    @staticmethod
    def bounds(start: int, count: int, layout: Layout) -> Array:
        """The second input, for a program in `layout`."""
        return np.empty(from_channels_first((0, 0, start, count), layout), np.float32)

    @staticmethod
    def start(bounds: Shape) -> int:
        return bounds[2]

    def output_shape(self, *shapes: Shape) -> Shape:
        shape, (*_, start, count) = shapes
        if start + count > shape[self.axis]:
            raise Error(f"axis {self.axis} of shape {shape} has no range from {start} to {start + count}")
        return (*shape[: self.axis], count, *shape[self.axis + 1 :])


@dataclass(frozen=True)
class Embed:
    """The reverse of `Part`: a longer tensor that holds the first input, and is undefined elsewhere.

    The second input's start is where that lies, and its count the whole length.
    """

    axis: int

    def output_shape(self, *shapes: Shape) -> Shape:
        shape, (*_, start, length) = shapes
        if start + shape[self.axis] > length:
            raise Error(f"axis {self.axis} of shape {shape} does not fit from {start} to {length}")
        return (*shape[: self.axis], length, *shape[self.axis + 1 :])


@dataclass(frozen=True)
class Pad:
    """`pads` has a (before, after) pair for every axis. Negative amounts crop, before any padding."""

    pads: tuple[tuple[int, int], ...]
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant"
    value: float = 0.0

    def output_shape(self, *shapes: Shape) -> Shape:
        result = []
        for size, (before, after) in zip(shapes[0], self.pads, strict=True):
            kept = size + min(before, 0) + min(after, 0)
            if kept < 0 or (kept == 0 and self.mode != "constant" and max(before, after) > 0):
                raise Error(
                    f"an axis of size {size} is too small for {self.mode} padding ({before}, {after})"
                )
            result.append(size + before + after)
        return tuple(result)


@dataclass(frozen=True)
class DepthToSpace:
    """Input channels are (*position, channel), or (channel, *position) if `channel_major`."""

    block: int
    channel_major: bool = False

    def output_shape(self, *shapes: Shape) -> Shape:
        batch, channels, *sizes = shapes[0]
        positions = self.block ** len(sizes)
        if channels % positions:
            raise Error(f"{channels} channels cannot be spread over blocks of {positions} positions")
        return (batch, channels // positions, *(size * self.block for size in sizes))


@dataclass(frozen=True)
class UnitAxes:
    """Adds and drops axes of size 1. `sources` has, for each output axis, an input axis or None."""

    sources: tuple[int | None, ...]

    def output_shape(self, *shapes: Shape) -> Shape:
        shape = shapes[0]
        if any(size != 1 for axis, size in enumerate(shape) if axis not in self.sources):
            raise Error(f"only axes of size 1 can be dropped from shape {shape}")
        return tuple(1 if axis is None else shape[axis] for axis in self.sources)


@dataclass(frozen=True)
class Reshape:
    """Keeps the order that the elements have in `layout`. `shape` is channels first, like every shape."""

    shape: Shape
    layout: Layout

    def output_shape(self, *shapes: Shape) -> Shape:
        if prod(shapes[0]) != prod(self.shape):
            raise Error(f"cannot reshape {shapes[0]} to {self.shape}")
        return self.shape
