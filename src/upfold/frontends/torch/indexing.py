"""Converters for the operators that read or write at given positions."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

from upfold.frontends.axes import positive_axis
from upfold.frontends.torch.arguments import Compared, Index, Promoted, Table
from upfold.ir.builder import Builder
from upfold.ir.composites import indexing, positions, sampling, shaping
from upfold.ir.dims import Dims, Size, maximum, minimum
from upfold.ir.expr import functions
from upfold.ir.expr.core import where
from upfold.ir.ops.indexing import Reduction
from upfold.ir.ops.sample import Interpolation, Padding
from upfold.ir.ops.search import Search
from upfold.ir.values import Value, constant
from upfold.support.errors import Unsupported
from upfold.support.types import DType

_INTERPOLATIONS: tuple[Interpolation, ...] = ("linear", "nearest", "cubic")
_PADDINGS: tuple[Padding, ...] = ("zeros", "border", "reflection")


def get_item(b: Builder, input: Value, key: Index, *, result: Dims) -> Value:
    return b.reshape(_sliced(b, input, _by_axis(key, input.rank)), result)


def set_item(b: Builder, input: Value, key: Index, value: Promoted) -> Value:
    items = _by_axis(key, input.rank)
    part = _sliced(b, input, items)
    if 0 in part.shape:
        return input
    # The value broadcasts against the part as PyTorch shapes it: with new axes, and without the picked ones.
    sizes = iter(size for size, item in zip(part.shape, items, strict=True) if isinstance(item, slice))
    shape = [
        1 if item is None else next(sizes)
        for item in _spelled_out(key, input.rank)
        if not isinstance(item, Size)
    ]
    value = shaping.squeeze(b, value, range(value.rank - len(shape)))
    return _replaced(b, input, items, b.reshape(b.broadcast(value, shape), part.shape))


def slice_axis(
    b: Builder, input: Value, dim: int = 0, start: Size | None = None, end: Size | None = None, step: int = 1
) -> Value:
    stop = None if end == sys.maxsize else end
    return shaping.index_range(b, input, positive_axis(dim, input.rank), start, stop, step)


def narrow(b: Builder, input: Value, dim: int, start: Size, length: Size) -> Value:
    return b.slice(input, positive_axis(dim, input.rank), shaping.from_start(start, input.shape[dim]), length)


def select(b: Builder, input: Value, dim: int, index: Size, *, result: Dims) -> Value:
    return b.reshape(narrow(b, input, dim, index, 1), result)


def index(b: Builder, input: Value, indices: Sequence[Value | None]) -> Value:
    axes, given = _indexed_axes(indices)
    if _are_adjacent(axes):
        return indexing.take_at(b, input, given, axes[0])
    others = [axis for axis in range(input.rank) if axis not in axes]
    return indexing.take_at(b, b.transpose(input, [*axes, *others]), given)


def index_put(
    b: Builder, input: Value, indices: Sequence[Value | None], values: Promoted, accumulate: bool = False
) -> Value:
    (mask, *others) = indices
    if mask and mask.dtype == "bool" and not (others or values.rank or accumulate):
        return b.map(where, shaping.unsqueeze(b, mask, range(mask.rank, input.rank)), values, input)
    axes, given = _indexed_axes(indices)
    if not _are_adjacent(axes):
        raise Unsupported("indices with other axes between them")
    return indexing.put_at(b, input, given, values, axes[0], "add" if accumulate else "replace")


def index_select(b: Builder, input: Value, dim: int, index: Value) -> Value:
    return indexing.take(b, input, b.raise_rank(index, 1), positive_axis(dim, input.rank), from_end=False)


def embedding(
    b: Builder,
    weight: Table,
    indices: Value,
    padding_idx: Any = -1,
    scale_grad_by_freq: Any = False,
    sparse: Any = False,
) -> Value:
    return indexing.take(b, weight, indices, 0, from_end=False)


def gather(b: Builder, input: Value, dim: int, index: Value, *, sparse_grad: Any = False) -> Value:
    return indexing.take_along(b, input, index, positive_axis(dim, input.rank), from_end=False)


def scatter(reduction: Reduction, b: Builder, input: Value, dim: int, index: Value, src: Promoted) -> Value:
    axis = positive_axis(dim, input.rank)
    for other, size in enumerate(index.shape):
        src = b.slice(src, other, 0, size) if src.rank else src
    return indexing.put_along(b, input, index, b.broadcast(src, index.shape), axis, reduction, from_end=False)


def search_sorted(
    b: Builder,
    sorted_sequence: Compared,
    input: Compared,
    *,
    out_int32: Any = False,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
    result: Dims,
    result_type: DType,
) -> Value:
    lines, values = sorted_sequence, b.raise_rank(input, max(input.rank, 1))
    if sorter:
        lines = indexing.take_along(b, lines, sorter, lines.rank - 1, from_end=False)
    positions = b.add(Search(right or side == "right"), values, b.raise_rank(lines, values.rank))
    return b.cast(b.reshape(positions, result), result_type)


def bucketize(
    b: Builder,
    input: Compared,
    boundaries: Compared,
    *,
    out_int32: Any = False,
    right: bool = False,
    result: Dims,
    result_type: DType,
) -> Value:
    return search_sorted(b, boundaries, input, right=right, result=result, result_type=result_type)


def grid_sampler(
    b: Builder, input: Value, grid: Value, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Value:
    modes = _INTERPOLATIONS[interpolation_mode], _PADDINGS[padding_mode]
    if modes[0] != "cubic" and modes[1] != "zeros":  # there PyTorch takes what has no place for -1
        # An infinity has one at the border, but not in a reflection.
        grid = b.map(
            lambda at: where(functions.is_nan(at if modes[1] == "border" else at * 0.0), -1.0, at), grid
        )
    return sampling.grid_sample(b, input, grid, *modes, align_corners)


def affine_grid(b: Builder, theta: Value, size: Dims, align_corners: bool | None = None) -> Value:
    return sampling.affine_grid(b, theta, size, bool(align_corners))


def _spelled_out(key: Index, rank: int) -> Iterator[Any]:
    """With whole slices in place of the ellipsis, which may be implied."""
    unnamed = rank - sum(item is not None and item is not ... for item in key)
    for item in key if ... in key else [*key, ...]:
        yield from [slice(None, None, 1)] * unnamed if item is ... else [item]


def _by_axis(key: Index, rank: int) -> list[Any]:
    return [item for item in _spelled_out(key, rank) if item is not None]


def _sliced(b: Builder, x: Value, items: Index) -> Value:
    for axis, item in enumerate(items):
        if isinstance(item, slice):
            x = shaping.index_range(b, x, axis, item.start, item.stop, item.step)
        else:
            x = narrow(b, x, axis, item, 1)
    return x


def _replaced(b: Builder, x: Value, items: Index, part: Value, axis: int = 0) -> Value:
    """`x` with `part` where the `items` from `axis` on point."""
    if axis == x.rank:
        return part
    item, size = items[axis], x.shape[axis]
    count, step = part.shape[axis], item.step if isinstance(item, slice) else 1
    start = shaping.from_start((item.start or 0) if isinstance(item, slice) else item, size)
    start = minimum(maximum(start, 0), size)
    part = _replaced(b, b.slice(x, axis, start, count, step), items, part, axis + 1)
    if step != 1:
        where_to = positions.arange(b, constant(start), constant(step), count)
        return indexing.put_at(b, x, [where_to], part, axis)
    end = start + count
    pieces = [b.slice(x, axis, 0, start), part, b.slice(x, axis, end, size - end)]
    return b.concat([piece for piece in pieces if piece.shape[axis] != 0], axis)


def _indexed_axes(indices: Sequence[Value | None]) -> tuple[list[int], list[Value]]:
    if any(index and index.dtype in ("bool", "uint8") for index in indices):
        raise Unsupported("a mask as an index")
    return [axis for axis, index in enumerate(indices) if index], list(filter(None, indices))


def _are_adjacent(axes: Sequence[int]) -> bool:
    return axes[-1] - axes[0] < len(axes)
