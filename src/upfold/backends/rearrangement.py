"""Follows chains of reshapes and transposes that strides cannot express, so that a chain costs one copy.

Each axis is a list of *runs*, like the digits of its index. A reshape regroups and splits them.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from upfold.backends.axes import NCHW, NHWC, Order
from upfold.ir.dims import Dims, Size, exact_quotient
from upfold.ir.ops.base import permute
from upfold.ir.ops.view import Reshape, Strided, Transpose, View
from upfold.support.types import MAX_RANK

_FEWEST_ROWS = 4  # a kernel's tight loop is over its rows
_MOST_PIECES = 8  # into which a copy with one run too many is cut


class Run(NamedTuple):
    size: Size
    stride: Size


# For each axis its runs, outermost first. None has size 1.
Runs = tuple[tuple[Run, ...], ...]


@dataclass(frozen=True)
class Restride(View):
    """Any strides, from `offset` elements past its source's first. That source must not move afterwards."""

    offset: Size
    strides: Dims

    def strided(self, shape: Dims, source: Strided) -> Strided:
        return Strided(source.offset + self.offset, self.strides)


class Piece(NamedTuple):
    """A copy that kernels can make: the views of its source and its target, with their orders."""

    shape: Dims
    views: tuple[Restride, Restride]
    orders: tuple[Order | None, Order]


class _Loop(NamedTuple):
    size: Size
    source: Size  # these two are strides
    target: Size


def runs_of(shape: Dims, strides: Dims) -> Runs:
    return tuple([(Run(*axis),) if axis[0] != 1 else () for axis in zip(shape, strides, strict=True)])


def strides_of(runs: Runs) -> Dims | None:
    """None if some axis takes several."""
    return None if any(axis[1:] for axis in runs) else tuple([axis[0].stride if axis else 0 for axis in runs])


def viewed(op: Reshape | Transpose, shape: Dims, runs: Runs) -> Runs | None:
    """None if a new axis would end inside a run that it does not divide."""
    if isinstance(op, Transpose):
        return permute(runs, op.order)
    result: list[tuple[Run, ...]] = [()] * len(op.shape)
    for old, new in op.groups(shape):
        left = _merged(run for axis in old for run in runs[axis])
        if not (left and new):
            return None
        for axis in reversed(new[1:]):
            if not (taken := _take(left, op.shape[axis])):
                return None
            result[axis] = taken
        result[new[0]] = tuple(left) if left[1:] else (Run(op.shape[new[0]], left[0].stride),)
    return tuple(result)


def pieces(runs: Runs, strides: Dims, order: Order) -> list[Piece] | None:
    """The copies into a tensor of these `strides`. None if kernels have too few axes for them."""
    axes = range(len(runs))
    loops = _joined(
        loop
        for axis in ((0, *axes[2:], 1) if order == NHWC else axes)
        for loop in _loops(runs[axis], strides[axis])
    )
    if len(loops) <= MAX_RANK:
        return [_piece(loops, 0, 0)]
    counts = [loop.size if isinstance(loop.size, int) else _MOST_PIECES + 1 for loop in loops[:-1]]
    if len(loops) > MAX_RANK + 1 or min(counts) > _MOST_PIECES:
        return None
    outer = loops.pop(counts.index(min(counts)))
    return [_piece(loops, i * outer.source, i * outer.target) for i in range(min(counts))]


def _merged(runs: Iterable[Run]) -> list[Run]:
    merged: list[Run] = []
    for run in runs:
        follows = merged and merged[-1].stride == run.stride * run.size
        merged.append(Run(merged.pop().size * run.size, run.stride) if follows else run)
    return merged


def _take(runs: list[Run], size: Size) -> tuple[Run, ...]:
    """Removes the innermost runs that make up `size`, and leaves at least one."""
    taken: tuple[Run, ...] = ()
    while size != 1:
        last = runs.pop()
        if runs and (rest := exact_quotient(size, last.size)):
            taken, size = (last, *taken), rest
            continue
        # The reshape's own condition says that the outermost run divides.
        if not (rest := exact_quotient(last.size, size) if runs else last.size // size):
            return ()
        runs.append(Run(rest, last.stride * size))
        return (Run(size, last.stride), *taken)
    return taken


def _loops(runs: Sequence[Run], stride: Size) -> Iterator[_Loop]:
    if runs:
        yield from _loops(runs[:-1], stride * runs[-1].size)
        yield _Loop(*runs[-1], stride)


def _joined(loops: Iterable[_Loop]) -> list[_Loop]:
    joined: list[_Loop] = []
    for loop in loops:
        follows = joined and joined[-1][1:] == (loop.source * loop.size, loop.target * loop.size)
        joined.append(loop._replace(size=joined.pop().size * loop.size) if follows else loop)
    return joined


def _piece(loops: list[_Loop], source: Size, target: Size) -> Piece:
    """Where different loops are contiguous on the two sides, the shorter plays the channels."""
    *outer, last = loops or [_Loop(1, 1, 1)]
    orders: tuple[Order | None, Order] = (NCHW if last.source == 1 else None, NCHW)
    if last.source != 1 and (other := next((loop for loop in outer if loop.source == 1), None)):
        outer.remove(other)
        channels, orders = other, (NHWC, NCHW)
        if isinstance(last.size, int) and not (isinstance(other.size, int) and other.size < last.size):
            channels, last, orders = last, other, (NCHW, NHWC)
        first, *outer = outer or [_Loop(1, 0, 0)]
        outer = [first, channels, *outer]
    elif len(outer) > 1 and isinstance(outer[-1].size, int) and outer[-1].size < _FEWEST_ROWS:
        outer[-2:] = outer[-1], outer[-2]
    shape, *strides = zip(*outer, last, strict=True)
    return Piece(shape, (Restride(source, strides[0]), Restride(target, strides[1])), orders)
