"""Covers an output with work-items that each make a few vectors of it, by themselves."""

from collections.abc import Callable, Sequence
from math import gcd

from upfold.backends.axes import AXES, NHWC, C, X, Y
from upfold.backends.gpu.codegen.memory import ACCESS_BYTES
from upfold.backends.gpu.codegen.values import Condition, Term, Value, all_hold, as_value, at_most, select
from upfold.backends.gpu.kernels.tensors import Finish, Position, moved
from upfold.ir.expr.core import nodes

# Gives so many channels of the result, from a position on.
Maker = Callable[[Position, int], Sequence[Value]]

_MOST_LANES = 8  # of bytes too, since each lane has its own copy of the expression
# Several rows share the search for a work-item's place, and keep more memory accesses under way.
ROWS = 4
_MOST_OPERATIONS = 800  # in all of a work-item's copies of the expression


def each_element(finish: Finish, make: Maker, rows: int = ROWS, by_channels: bool = True) -> None:
    """Without `by_channels`, `make` is asked for one element at a time."""
    output = finish.output
    lanes = min(ACCESS_BYTES // output.memory.item, _MOST_LANES)
    if finish.expr and len(nodes(finish.expr)) * lanes * rows > _MOST_OPERATIONS:
        rows = 1
    channels = gcd(output.alignment, lanes) if by_channels else 1
    dense = output.order != NHWC or output.stride[X] == output.channels
    if channels >= min(lanes, 4) or not dense:
        _by_channels(finish, make, channels, rows)
    else:
        _along_rows(finish, make, lanes, rows if Y in output.axes else 1)


def _by_channels(finish: Finish, make: Maker, lanes: int, rows: int) -> None:
    output, k = finish.output, finish.output.k
    across = Y if Y in output.axes else X
    lengths = {across: rows, C: lanes}
    place = k.work_items([k.blocks(output.extent[axis], lengths.get(axis, 1)) for axis in AXES])
    corner = [k.keep(index * lengths.get(axis, 1)) for axis, index in enumerate(place)]
    results = []
    for exists, position in _rows(finish, corner, across, rows):
        results.append((exists, position, finish.apply(position, make(position, lanes))))
    for exists, position, values in results:
        with k.when(exists):
            output.write(position, values)


def _along_rows(finish: Finish, make: Maker, lanes: int, rows: int) -> None:
    """Takes a row's pixels and channels as one run. Where its vectors are not aligned, lanes lie far apart.

    Either way, neighbouring work-items write neighbouring memory.
    """
    output, k = finish.output, finish.output.k
    channels = (output.order == NHWC and output.channels) or 1
    outer = output.order[: output.order.index(X)]
    length = k.count(output.extent[X], channels)
    vectors = k.blocks(length, lanes)
    remainder = k.derived(_misalignment, lanes, length, output.start, *(output.stride[a] for a in outer))
    *place, number = k.work_items(
        [*(k.blocks(output.extent[a], rows if a == Y else 1) for a in outer), vectors]
    )
    corner = moved(
        [0] * 5, {a: k.keep(i * (rows if a == Y else 1)) for a, i in zip(outer, place, strict=True)}
    )
    aligned = k.let(as_value(remainder).equals(0))
    first, step = k.let(select(aligned, number * lanes, number)), k.let(select(aligned, 1, vectors))
    wanted = [k.let(first + step * lane) for lane in range(lanes)]
    picks = [k.let(at_most(index, length - 1)) for index in wanted]
    pixels = [
        {X: k.let(index // channels), C: k.keep(index % channels)} if channels > 1 else {X: index}
        for index in picks
    ]
    results = []
    for exists, start in _rows(finish, corner, Y, rows):
        positions = [moved(start, dict(pixel)) for pixel in pixels]
        results.append((exists, start, [finish.apply(at, make(at, 1))[0] for at in positions]))
    for exists, start, values in results:
        row = output.memory.at(output.offset(start))
        with k.when(all_hold(exists, aligned)):
            row.store(first, values)
        for index, value in zip(wanted, values, strict=True):
            with k.when(all_hold(exists, ~aligned, index < length)):
                row.store(index, [value])


def _misalignment(lanes: int, *steps: int) -> int:
    return gcd(*steps) % lanes


def _rows(finish: Finish, corner: Position, axis: int, count: int) -> list[tuple[Condition, Position]]:
    """Whether each row exists, and its position. The others repeat the last, so they can be read too."""
    k, size = finish.output.k, finish.output.extent[axis]
    later: list[Term] = [corner[axis] + row for row in range(1, count)]
    return [
        (True, corner),
        *((index < size, moved(corner, {axis: k.keep(at_most(index, size - 1))})) for index in later),
    ]
