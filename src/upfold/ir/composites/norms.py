"""Softmax and the normalizations.

Statistics are taken in float32, whatever the tensor's type, and by formulas in which nothing cancels.
"""

import operator
from collections.abc import Sequence

import numpy as np

from upfold.ir.builder import Builder
from upfold.ir.composites.statistics import reduce
from upfold.ir.dims import Size
from upfold.ir.expr import functions
from upfold.ir.values import Value, constant
from upfold.support.types import Array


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


def _squares(b: Builder, x: Value, mean: Value) -> Value:
    return b.map(lambda x, m: (distance := x - m) * distance, x, mean, dtype="float32")
