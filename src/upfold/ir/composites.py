"""Operators that are short functions over the primitives, and so run on every back end.

Statistics are taken in float32, whatever the tensor's type, and by formulas in which nothing cancels.
"""

import operator
from collections.abc import Sequence

import numpy as np

from upfold.ir.builder import Builder
from upfold.ir.dims import Size, is_natural, less, maximum, minimum, product
from upfold.ir.expr import functions
from upfold.ir.ops.conv import Conv, Filter
from upfold.ir.ops.dot import Dot
from upfold.ir.ops.reduce import Reduce, Statistic
from upfold.ir.ops.window import Window
from upfold.ir.values import Value, constant
from upfold.support.errors import Error
from upfold.support.integers import ceil_div
from upfold.support.types import Array, DType


def reduce(
    b: Builder,
    statistic: Statistic,
    x: Value,
    axes: Sequence[int],
    keep_axes: bool = True,
    dtype: DType | None = None,
) -> Value:
    y = b.add(Reduce(statistic, tuple(sorted(axes))), x, dtype=dtype) if axes else x
    return y if keep_axes else squeeze(b, y, axes)


def squeeze(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    for axis in axes:
        b.require.equal(x.shape[axis], 1, "only axes of size 1 can be dropped from shape {}", x.shape)
    return b.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def unsqueeze(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    """`axes` are the result's."""
    sizes = iter(x.shape)
    return b.reshape(x, [1 if axis in axes else next(sizes) for axis in range(x.rank + len(axes))])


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
        index += size * less(index, 0)
        return minimum(index if is_natural(index) else maximum(index, low), high)

    first, end = position(start, low if step > 0 else high), position(stop, high if step > 0 else low)
    count = ceil_div(maximum(end - first if step > 0 else first - end, 0), abs(step))
    return b.slice(x, axis, first, count, step)


def matmul(b: Builder, x: Value, y: Value, bias: Array | None = None) -> Value:
    """NumPy's, and then plus a `bias` for each column. With a constant matrix it is a 1x1 convolution."""
    if not x.rank or not y.rank:
        raise Error(f"cannot multiply shapes {x.shape} and {y.shape}")
    if y.rank == 1:
        result = matmul(b, x, unsqueeze(b, y, [1]), bias)
        return squeeze(b, result, [result.rank - 1])
    if y.rank == 2 and y.is_constant and not x.is_known and 0 not in y.shape:
        b.require.equal(x.shape[-1], y.shape[0], "cannot multiply shapes {} and {}", x.shape, y.shape)
        pixels = b.to_channels_first(b.raise_rank(x, 3))
        weight = np.asarray(y.array.T, np.float32)[..., *[None] * (pixels.rank - 2)]
        windows = (Window(1, may_be_empty=True),) * (pixels.rank - 2)
        result = b.conv(pixels, Filter.of(Conv(windows), weight, bias))
        return b.reshape(b.to_channels_last(result), (*x.shape[:-1], y.shape[1]))
    rank = max(x.rank, y.rank)
    result = b.add(Dot(), b.raise_rank(x, rank), b.raise_rank(y, rank))
    result = squeeze(b, result, [rank - 2]) if x.rank == 1 else result
    return result if bias is None else b.map(operator.add, result, constant(bias))


def softmax(b: Builder, x: Value, axes: Sequence[int], sharpness: float = 1.0) -> Value:
    top = reduce(b, "max", x, axes)
    if sharpness == 1:
        powers = b.map(lambda x, top: functions.exp(x - top), x, top, dtype="float32")
    else:
        powers = b.map(lambda x, top: functions.exp((x - top) * sharpness), x, top, dtype="float32")
    return b.map(operator.truediv, powers, reduce(b, "sum", powers, axes), dtype=x.dtype)


def layer_norm(
    b: Builder, x: Value, axes: Sequence[int], gain: Value | float, offset: Value | float, epsilon: float
) -> Value:
    mean = reduce(b, "mean", x, axes, dtype="float32")
    scale = b.map(lambda v: 1 / functions.sqrt(v + epsilon), reduce(b, "mean", _squares(b, x, mean), axes))
    return b.map(lambda x, m, s, g, o: (x - m) * s * g + o, x, mean, scale, gain, offset)


def group_norm(
    b: Builder, x: Value, groups: Size, gain: Value | float, offset: Value | float, epsilon: float
) -> Value:
    """Of (batch, channels, *spatial). `gain` and `offset` broadcast against it."""
    batch, channels = x.shape[:2]
    for size in x.shape[2:]:
        b.require.limit(size, 1, "cannot normalize over an empty axis of shape {}", x.shape)

    def group_mean(values: Value) -> Value:
        # Each channel's first, so that the large tensor keeps its layout.
        means = reduce(b, "mean", values, range(2, x.rank), dtype="float32")
        if groups == channels:
            return means
        members = b.reshape(means, (batch, 1, groups, channels // groups))
        return b.reshape(b.broadcast(reduce(b, "mean", members, [3]), members.shape), means.shape)

    mean = group_mean(x)
    scale = b.map(lambda v, g: g / functions.sqrt(v + epsilon), group_mean(_squares(b, x, mean)), gain)
    return b.map(functions.normalize, x, mean, scale, offset)


def batch_norm(
    b: Builder, x: Value, mean: Array, variance: Array, gain: Array, offset: Array, epsilon: float
) -> Value:
    """With a value for each position along axis 1."""
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance.astype(np.float64) + epsilon)
        terms = [constant(t.reshape(-1, *[1] * (x.rank - 2)), "float32") for t in (mean, scale, offset)]
    return b.map(functions.normalize, x, *terms)


def flatten(b: Builder, x: Value, axis: int) -> Value:
    """A matrix, whose rows are the positions along the axes before `axis`."""
    return b.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


def _squares(b: Builder, x: Value, mean: Value) -> Value:
    return b.map(lambda x, m: (distance := x - m) * distance, x, mean, dtype="float32")
