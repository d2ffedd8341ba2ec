"""Pools other than maxima and means, of (batch, channels, *spatial)."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from upfold.ir.builder import Builder
from upfold.ir.composites.positions import iota
from upfold.ir.composites.statistics import absolute_power, statistics_type
from upfold.ir.dims import Dims, Size, product
from upfold.ir.expr.core import Expr, equal, where
from upfold.ir.expr.functions import is_nan
from upfold.ir.ops.pad import Pad
from upfold.ir.ops.pool import Pool
from upfold.ir.ops.window import Window, output_sizes
from upfold.ir.values import Value
from upfold.support.errors import Unsupported

_MOST_TAPS = 256  # each takes a few nodes


def lp_pool(b: Builder, x: Value, windows: Sequence[Window], p: float) -> Value:
    powers = b.map(lambda x: absolute_power(x, p), x, dtype=statistics_type(x))
    # A mean would not count what a last window overhangs, so that becomes padding.
    overhanging = [
        replace(w, ceil_mode=False, padding=_with_overhang(w, 0)) if w.ceil_mode else w for w in windows
    ]
    means, taps = b.add(Pool("mean", tuple(overhanging), True), powers), prod(w.kernel for w in windows)
    for axis, size in enumerate(output_sizes(b.require, tuple(windows), x.shape), 2):
        means = b.slice(means, axis, 0, size)
    return b.map(lambda mean: absolute_power(mean * taps, 1 / p), means, dtype=x.dtype)


def positions_of_maxima(
    b: Builder, x: Value, maxima: Value, windows: Sequence[Window], column_major: bool = False
) -> Value:
    """Of the first in each window, counted through the pixels of its channel."""
    if prod(window.kernel for window in windows) > _MOST_TAPS:
        raise Unsupported(f"the positions of maxima in windows of more than {_MOST_TAPS} taps")
    sizes = x.shape[:1:-1] if column_major else x.shape[2:]
    places = b.reshape(iota(b, product(sizes)), (1, 1, *sizes))
    places = b.transpose(places, (0, 1, *range(x.rank - 1, 1, -1))) if column_major else places
    taps = zip(
        _taps(b, x, windows, maxima.shape, 0), _taps(b, places, windows, maxima.shape, -1), strict=True
    )

    def earliest(found: Expr, value: Expr, place: Expr, top: Expr) -> Expr:
        return where((found < 0) & (equal(value, top) | is_nan(value)), place, found)

    found: Value | int = -1
    for value, place in taps:
        found = b.map(earliest, found, value, place, maxima, dtype="int64")
    assert isinstance(found, Value)
    return found


def _with_overhang(window: Window, size: Size) -> Any:
    """Its padding, and as much more as a last window can overhang."""
    before, after = window.pads(size)
    return before, after + window.stride - 1


def _taps(b: Builder, x: Value, windows: Sequence[Window], result: Dims, fill: int) -> Iterator[Value]:
    """What each output's window holds at one tap, for each in turn."""
    pads = map(_with_overhang, windows, x.shape[2:])
    padded = b.add(Pad(((0, 0), (0, 0), *pads), value=fill), x)
    for tap in itertools.product(*(range(window.kernel) for window in windows)):
        y = padded
        for axis, (window, offset) in enumerate(zip(windows, tap, strict=True), 2):
            y = b.slice(y, axis, offset * window.dilation, result[axis], window.stride)
        yield y
