"""Reading pictures at computed coordinates."""

from collections.abc import Sequence

from upfold.ir.builder import Builder
from upfold.ir.composites.positions import iota
from upfold.ir.dims import Size
from upfold.ir.expr.core import Expr, where_less
from upfold.ir.ops.sample import Interpolation, Padding, Sample
from upfold.ir.values import Value, constant
from upfold.support.errors import Error


def grid_sample(
    b: Builder, x: Value, grid: Value, interpolation: Interpolation, padding: Padding, align_corners: bool
) -> Value:
    """PyTorch's. The grid is (batch, *spatial, coordinates), with the last axis's coordinate first."""
    complaint = ("a grid of shape {} does not suit a tensor of shape {}", grid.shape, x.shape)
    if x.rank < 3 or grid.rank != x.rank:
        raise Error(complaint[0].format(*complaint[1:]))
    b.require.same_shape((grid.shape[0], grid.shape[-1]), (x.shape[0], x.rank - 2), *complaint)
    shape = (grid.shape[0], 1, *grid.shape[1:-1])
    coordinates = [b.reshape(b.slice(grid, x.rank - 1, i, 1), shape) for i in reversed(range(x.rank - 2))]
    return b.add(Sample(interpolation, padding, "centers" if align_corners else "edges"), x, *coordinates)


def affine_grid(b: Builder, theta: Value, shape: Sequence[Size], align_corners: bool) -> Value:
    """PyTorch's. `shape` is that of the sampled result, and `theta` has a matrix for each of its batch."""
    rank, count = len(shape), len(shape) - 2
    matrices = (shape[0], count, count + 1)
    b.require.same_shape(theta.shape, matrices, "theta must have shape {}, got {}", matrices, theta.shape)

    def coordinate(size: Expr, i: Expr) -> Expr:
        if align_corners:
            return where_less(1.0, size, (i * 2.0 + 1.0 - size) / (size - 1.0), -1.0)
        return (i * 2.0 + 1.0 - size) / size

    def column(i: int) -> Value:
        return b.reshape(b.slice(theta, 2, i, 1), (shape[0], *[1] * count, count))

    grid = column(count)
    for axis, size in enumerate(shape[2:], 1):
        along = b.map(coordinate, constant(size, "int64"), iota(b, size, axis, rank), dtype="float32")
        grid = b.map(lambda grid, factor, at: grid + factor * at, grid, column(count - axis), along)
    return grid
