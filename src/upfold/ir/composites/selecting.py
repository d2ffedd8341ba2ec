"""Operators whose results have sizes that depend on the data. `size_of` turns a computed count into one."""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import NamedTuple

from upfold.ir.builder import Builder
from upfold.ir.composites import statistics
from upfold.ir.composites.positions import iota
from upfold.ir.composites.ranking import comparable
from upfold.ir.composites.shaping import flatten, unsqueeze
from upfold.ir.dims import Size, minimum, product
from upfold.ir.expr import arithmetic, functions
from upfold.ir.expr.core import Expr, convert, equal, where
from upfold.ir.ops.base import with_item
from upfold.ir.ops.indexing import Gather, Scatter
from upfold.ir.ops.scan import Scan
from upfold.ir.ops.sort import ArgSort, Ranking
from upfold.ir.ops.suppress import CORNERS, Suppress
from upfold.ir.values import Value, constant
from upfold.support.errors import Unsupported

SizeOf = Callable[[Value], Size]
_ASCENDING = Ranking(descending=False, nan_first=False)
_MOST_COLUMNS = 64  # of the slices that `unique` compares; each takes a sort of its own


def flat_nonzero(b: Builder, x: Value, size_of: SizeOf) -> Value:
    """NumPy's `flatnonzero`."""
    flat = b.reshape(x, [length := product(x.shape)])
    flags = b.map(lambda x: convert(convert(x, "bool"), "int64"), flat, dtype="int64")
    count = size_of(statistics.reduce(b, "sum", flags, [0]))
    # Each zero writes to the place of the next element that is none, which then writes over it.
    places = b.add(Scan(0, exclusive=True), flags)
    room = b.broadcast(constant(0, "int64"), [count + 1])
    return b.slice(b.add(Scatter(0), room, places, iota(b, length)), 0, 0, count)


def nonzero(b: Builder, x: Value, size_of: SizeOf) -> Value:
    """The coordinates of each element that is not zero, as the columns of a matrix."""
    rest, rows = unsqueeze(b, flat_nonzero(b, x, size_of), [0]), list[Value]()
    for size in reversed(x.shape[1:]):
        rows.insert(0, b.map(arithmetic.fmod, rest, constant(size, "int64")))
        rest = b.map(arithmetic.quotient, rest, constant(size, "int64"))
    return b.concat([rest, *rows], 0) if x.rank else b.slice(rest, 0, 0, 0)


class Unique(NamedTuple):
    values: Value
    first: Value  # where each of the values first occurs
    inverse: Value  # which of the values each slice is
    counts: Value


def unique(b: Builder, x: Value, axis: int, size_of: SizeOf, sort: bool = True) -> Unique:
    """The distinct slices along an axis: sorted, or else in the order in which they first occur."""
    rows = flatten(
        b, b.transpose(comparable(b, x), [axis, *(other for other in range(x.rank) if other != axis)]), 1
    )
    (length, width), take = rows.shape, partial(b.add, Gather(0))
    if not isinstance(width, int) or not 0 < width <= _MOST_COLUMNS:
        raise Unsupported(f"slices of other than 1 to {_MOST_COLUMNS} elements")
    order = b.add(ArgSort(0, length, _ASCENDING), b.slice(rows, 1, width - 1, 1))
    for column in reversed(range(width - 1)):
        order = take(order, b.add(ArgSort(0, length, _ASCENDING), take(b.slice(rows, 1, column, 1), order)))
    places = iota(b, length, 0, 2)
    before = take(order, b.map(lambda i: functions.relu(i - 1), places))

    def differs(place: Expr, x: Expr, before: Expr) -> Expr:
        same = equal(x, before) | (functions.is_nan(x) & functions.is_nan(before))
        return convert(~same | equal(place, 0), "int64")

    opens = statistics.reduce(b, "max", b.map(differs, places, take(rows, order), take(rows, before)), [1])
    opens, order = (b.reshape(value, [length]) for value in (opens, order))
    starts = flat_nonzero(b, opens, size_of)
    (count,), first = starts.shape, take(order, starts)
    inverse = b.add(Scatter(0), order, order, b.map(lambda n: n - 1, b.add(Scan(0), opens)))
    if not sort:
        by_occurrence = b.add(ArgSort(0, count, _ASCENDING), first)
        renumbered = b.add(Scatter(0), by_occurrence, by_occurrence, iota(b, count))
        first, inverse = take(first, by_occurrence), take(renumbered, inverse)
    zeros, ones = (b.broadcast(constant(n, "int64"), [size]) for n, size in ((0, count), (1, length)))
    values = b.add(Gather(axis), x, b.reshape(first, with_item((1,) * x.rank, axis, count)))
    return Unique(values, first, inverse, b.add(Scatter(0, "add"), zeros, inverse, ones))


def non_max_suppression(
    b: Builder,
    corners: Value,
    scores: Value,
    most: Size,
    allowed: Value,
    least_score: Value | None,
    size_of: SizeOf,
) -> Value:
    """A row of picture, class and box for each box that is kept. See `Suppress` for corners and overlaps.

    `corners` are (pictures, boxes, 4) and `scores` (pictures, classes, boxes). Only higher scores take part.
    """
    pictures, classes, length = scores.shape
    candidates, lists = length, pictures * classes
    counts = b.broadcast(constant(length, "int64"), (pictures, classes, 1))
    if least_score:
        passes = b.map(lambda score, least: convert(score > least, "int32"), scores, least_score)
        counts = b.cast(statistics.reduce(b, "sum", passes, [2]), "int64")
        candidates = size_of(b.map(functions.relu, statistics.reduce(b, "max", counts, [0, 1])))
        # Equal values cost the sort least.
        scores = b.map(lambda score, least: where(score > least, score, -inf), scores, least_score)
    order = b.add(ArgSort(2, candidates, Ranking(descending=True, nan_first=False)), scores)
    ranked = b.add(Gather(2), unsqueeze(b, corners, [1]), unsqueeze(b, order, [3]))
    inputs = (
        b.reshape(ranked, (lists, candidates, CORNERS)),
        b.reshape(counts, (lists, 1)),
        b.reshape(allowed, (1, 1)),
    )
    kept = b.add(Suppress(most := minimum(most, candidates)), *inputs)
    boxes = b.reshape(b.add(Gather(1), b.reshape(order, (lists, candidates)), kept), (lists * most, 1))
    found = unsqueeze(b, flat_nonzero(b, b.map(lambda place: place > -1, kept), size_of), [1])
    which = b.map(arithmetic.quotient, found, constant(most, "int64"))
    columns = [
        b.map(part, which, constant(classes, "int64")) for part in (arithmetic.quotient, arithmetic.fmod)
    ]
    return b.concat([*columns, b.add(Gather(0), boxes, found)], 1)
