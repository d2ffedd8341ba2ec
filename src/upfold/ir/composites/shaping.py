"""Operators that only rearrange a tensor."""

from collections.abc import Sequence
from itertools import accumulate

from upfold.ir.builder import Builder
from upfold.ir.dims import Size, is_natural, less, maximum, minimum, product
from upfold.ir.ops.base import with_item
from upfold.ir.values import Value
from upfold.support.errors import Error
from upfold.support.integers import ceil_div


def squeeze(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    for axis in axes:
        b.require.equal(x.shape[axis], 1, "only axes of size 1 can be dropped from shape {}", x.shape)
    return b.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def unsqueeze(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    """`axes` are the result's."""
    sizes = iter(x.shape)
    return b.reshape(x, [1 if axis in axes else next(sizes) for axis in range(x.rank + len(axes))])


def stack(b: Builder, parts: Sequence[Value], axis: int) -> Value:
    return b.concat([unsqueeze(b, x, [axis]) for x in parts], axis)


def split(b: Builder, x: Value, axis: int, lengths: Sequence[Size]) -> list[Value]:
    starts = accumulate(lengths, initial=0)
    return [b.slice(x, axis, start, length) for start, length in zip(starts, lengths, strict=False)]


def unstack(b: Builder, x: Value, axis: int, count: int) -> list[Value]:
    """The first `count` slices, without the axis."""
    return [squeeze(b, part, [axis]) for part in split(b, x, axis, [1] * count)]


def flip(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    for axis in axes:
        x = b.slice(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


def from_start(index: Size, size: Size) -> Size:
    """A negative index counts from the end."""
    return index + size * less(index, 0)


def index_range(
    b: Builder, x: Value, axis: int, start: Size | None, stop: Size | None, step: int = 1
) -> Value:
    """`x[start:stop:step]` along an axis, as in Python.

    A crop of fixed amounts from the ends of a free axis stays just that, so that it can be streamed. The axis
    must then be long enough for it.
    """
    size = x.shape[axis]
    if step == 0:
        raise Error("a slice's step cannot be 0")
    if step == 1 and not isinstance(size, int) and isinstance(ahead := start or 0, int) and ahead >= 0:  # noqa: SIM102
        if stop is None or (isinstance(stop, int) and stop < 0):
            cropped = ahead - (stop or 0)
            b.require.limit(size, cropped, "axis {} of shape {} is too small for its crop", axis, x.shape)
            return b.slice(x, axis, ahead, size - cropped)
    if stop is None and isinstance(phase := start or 0, int) and 0 <= phase < step:
        return b.slice(x, axis, phase, ceil_div(size - phase, step), step)
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def position(index: Size | None, default: Size) -> Size:
        if index is None:
            return default
        index = from_start(index, size)
        return minimum(index if is_natural(index) else maximum(index, low), high)

    first, end = position(start, low if step > 0 else high), position(stop, high if step > 0 else low)
    count = ceil_div(maximum(end - first if step > 0 else first - end, 0), abs(step))
    return b.slice(x, axis, first, count, step)


def flatten(b: Builder, x: Value, axis: int) -> Value:
    """A matrix, whose rows are the positions along the axes before `axis`."""
    return b.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


def tile(b: Builder, x: Value, repeats: Sequence[Size]) -> Value:
    """With a count for each axis. The short runs are copied first, while they are few."""
    for axis, count in reversed(list(enumerate(repeats))):
        if count != 1:
            one = unsqueeze(b, x, [axis])
            many = b.broadcast(one, with_item(one.shape, axis, count))
            x = b.reshape(many, with_item(x.shape, axis, count * x.shape[axis]))
    return x


def space_to_depth(b: Builder, x: Value, block: int, channel_major: bool = False) -> Value:
    """Undoes `DepthToSpace`, on (batch, channels, *spatial)."""
    batch, channels, *sizes = x.shape
    for size in sizes:
        b.require.equal(size % block, 0, "shape {} does not split into blocks of {}", x.shape, block)
    counts = [size // block for size in sizes]
    split = b.reshape(x, (batch, channels, *(n for count in counts for n in (count, block))))
    outer, inner = range(2, split.rank, 2), range(3, split.rank, 2)
    moved = b.transpose(split, (0, *((1, *inner) if channel_major else (*inner, 1)), *outer))
    return b.reshape(moved, (batch, channels * block ** len(sizes), *counts))
