"""Matrix products."""

import operator

import numpy as np

from upfold.ir.builder import Builder
from upfold.ir.composites.shaping import squeeze, unsqueeze
from upfold.ir.dims import product
from upfold.ir.ops.conv import Conv, Filter
from upfold.ir.ops.dot import Dot
from upfold.ir.ops.window import Window
from upfold.ir.values import Value, constant
from upfold.support.errors import Error
from upfold.support.types import MAX_RANK, Array


def matmul(b: Builder, x: Value, y: Value, bias: Array | None = None) -> Value:
    """NumPy's, and then plus a `bias` for each column. With a constant matrix it is a 1x1 convolution."""
    if not x.rank or not y.rank:
        raise Error(f"cannot multiply shapes {x.shape} and {y.shape}")
    if y.rank == 1:
        result = matmul(b, x, unsqueeze(b, y, [1]), bias)
        return squeeze(b, result, [result.rank - 1])
    if y.rank == 2 and y.is_constant and not x.is_known and 0 not in y.shape:
        b.require.equal(x.shape[-1], y.shape[0], "cannot multiply shapes {} and {}", x.shape, y.shape)
        rows = x if x.rank <= MAX_RANK else b.reshape(x, (x.shape[0], product(x.shape[1:-1]), x.shape[-1]))
        pixels = b.to_channels_first(b.raise_rank(rows, 3))
        weight = np.asarray(y.array.T, np.float32)[..., *[None] * (pixels.rank - 2)]
        windows = (Window(1, may_be_empty=True),) * (pixels.rank - 2)
        result = b.conv(pixels, Filter.of(Conv(windows), weight, bias))
        return b.reshape(b.to_channels_last(result), (*x.shape[:-1], y.shape[1]))
    rank = max(x.rank, y.rank)
    result = b.add(Dot(), b.raise_rank(x, rank), b.raise_rank(y, rank))
    result = squeeze(b, result, [rank - 2]) if x.rank == 1 else result
    return result if bias is None else b.map(operator.add, result, constant(bias))


def transpose_matrices(b: Builder, x: Value) -> Value:
    """Swaps the last two axes."""
    return b.transpose(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2))
