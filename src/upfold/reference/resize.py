"""Upsampling, one axis and one output position at a time."""

import math
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from upfold.errors import Error
from upfold.reference.common import Doubles, each_axis, finish, read_input


@np.errstate(all="ignore")
def upsample(
    x: ArrayLike,
    scale: Any = None,
    *,
    size: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    activation: Any = None,
    layout: str = "channels_first",
    method: str = "auto",
    device: str = "cpu",
) -> Doubles:
    """PyTorch's `interpolate`, with positions worked out as exact fractions."""
    if (scale is None) == (size is None):
        raise Error(f"give either scale or size, got scale={scale!r} and size={size!r}")
    if mode not in ("nearest", "linear"):
        raise Error(f"mode must be 'nearest' or 'linear', got {mode!r}")
    y = read_input(x, layout)
    axes = y.ndim - 2
    for axis, (factor, count) in enumerate(
        zip(each_axis(scale, axes), each_axis(size, axes), strict=True), 2
    ):
        rows = np.moveaxis(y, axis, 0)
        if count is None:
            # Through `str`, 1.1 means 11/10 and not the nearest binary fraction.
            count, step = math.floor(len(rows) * factor), 1 / Fraction(str(factor))
        else:
            step = Fraction(len(rows), int(count))
        if mode == "nearest":
            resized = [rows[min(math.floor(o * step), len(rows) - 1)] for o in range(count)]
        elif count == len(rows):
            continue  # as in PyTorch, even if the scale is not quite 1
        elif align_corners:
            resized = [_between(rows, Fraction(o * (len(rows) - 1), max(count - 1, 1))) for o in range(count)]
        else:
            resized = [_between(rows, ((2 * o + 1) * step - 1) / 2) for o in range(count)]
        y = np.stack(resized, axis)
    return finish(y, None, activation, layout)


def _between(rows: Doubles, position: Fraction) -> Doubles:
    """The value at `position` on the line through its two neighbours. The ends are held."""
    position = min(max(position, Fraction(0)), Fraction(len(rows) - 1))
    left, share = math.floor(position), float(position % 1)
    blend: Doubles = rows[left] * (1 - share) + rows[left + 1] * share if share else rows[left]
    return blend
