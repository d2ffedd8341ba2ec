"""Upsampling, one axis and one output position at a time."""

import math
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from upfold.reference.common import Numbers, activate, each_axis, read_input, write_output
from upfold.reference.quantized import Steps, is_8_bit
from upfold.support.errors import Error


@np.errstate(all="ignore")
def upsample(
    x: ArrayLike,
    scale: Any = None,
    *,
    size: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    activation: Any = None,
    input_quant: Any = None,
    output_quant: Any = None,
    layout: str = "channels_first",
    method: str = "auto",
    precision: str = "float32",
    device: str = "cpu",
) -> Numbers:
    """PyTorch's `interpolate`, with positions worked out as exact fractions."""
    if (scale is None) == (size is None):
        raise Error(f"give either scale or size, got scale={scale!r} and size={size!r}")
    if mode not in ("nearest", "linear"):
        raise Error(f"mode must be 'nearest' or 'linear', got {mode!r}")
    x = read_input(x, layout)
    if not is_8_bit(x) and input_quant is None and output_quant is None:
        y = _resize(x.astype(np.float64), scale, size, mode, align_corners)
        return write_output(activate(y, activation), layout)
    source, to = Steps.of(x, input_quant), Steps.of(x, output_quant or input_quant)
    y = _resize(x.astype(np.float32), scale, size, mode, align_corners)
    stored = to.store((y - source.zero.astype(np.float32)) * (source.scale / to.scale))
    return write_output(to.activate(stored, activation), layout)


def _resize(y: Numbers, scale: Any, size: Any, mode: str, align_corners: bool | None) -> Numbers:
    """In the type of `y`, the last axis first."""
    axes = y.ndim - 2
    wanted = zip(range(2, y.ndim), each_axis(scale, axes), each_axis(size, axes), strict=True)
    for axis, factor, count in reversed(list(wanted)):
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
    return y


def _between(rows: Numbers, position: Fraction) -> Numbers:
    """The value at `position` on the line through its two neighbours. The ends are held."""
    position = min(max(position, Fraction(0)), Fraction(len(rows) - 1))
    left, share = math.floor(position), rows.dtype.type(float(position % 1))
    blend: Numbers = rows[left] * (1 - share) + rows[left + 1] * share if share else rows[left]
    return blend
