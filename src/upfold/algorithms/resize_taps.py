"""Which inputs each output of a resize, or of padding that repeats the input, reads along one axis."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from upfold.ir.ops.movement import Pad
from upfold.ir.ops.resize import Resize, Rounding
from upfold.support.errors import Error
from upfold.support.types import Shape


class Taps(NamedTuple):
    """Output `o` is `x[first[o]] * (1 - weight[o]) + x[second[o]] * weight[o]`.

    `second` is `first + 1` or `first`, and in a resize neither ever decreases. Where a linear resize reads
    one input twice, the weight is a half: zero would turn an infinity into NaN.
    """

    first: NDArray[np.int64]
    second: NDArray[np.int64]
    weight: NDArray[np.float32]


def resize_taps(op: Resize, shape: Shape, axis: int, outputs: slice = slice(None)) -> Taps:
    """Positions are worked out in integers, so ties are exact and long axes lose nothing."""
    size, step, start, denominator = op.sampling(shape, axis)
    if op.float32_positions:
        positions = _float32_positions(op, shape[axis], size, axis, np.arange(*outputs.indices(size)))
        # Their fractions are then exact, or too small to matter.
        denominator = 1 << 40
        return _taps(
            op, np.ceil(positions * np.float32(denominator)).astype(np.int64), denominator, shape[axis]
        )
    if max(size * step + abs(start), shape[axis] * denominator) >= 2**63:
        raise Error(f"resizing {shape[axis]} inputs to {size} takes positions that are past 64 bits")
    numerators = np.arange(*outputs.indices(size), dtype=np.int64)
    numerators *= step
    numerators += start
    return _taps(op, numerators, denominator, shape[axis])


def _float32_positions(
    op: Resize, source: int, size: int, axis: int, outputs: NDArray[np.int64]
) -> NDArray[np.float32]:
    """The specification's formulas, step by step. Symmetric half pixels must need no offset."""
    wanted, index = op.axes[axis], outputs.astype(np.float32)
    scale = np.float32(float(wanted.scale) if wanted and wanted.scale else size / source)
    match op.coordinates:
        case "align_corners" | "pytorch_half_pixel" if size == 1:
            return np.zeros_like(index)
        case "align_corners":
            return index * np.float32(source - 1) / np.float32(size - 1)
        case "asymmetric":
            return index / scale
        case "tf_half_pixel_for_nn":
            return (index + np.float32(0.5)) / scale
    return (index + np.float32(0.5)) / scale - np.float32(0.5)


def _taps(op: Resize, numerators: NDArray[np.int64], denominator: int, source: int) -> Taps:
    np.maximum(numerators, 0, out=numerators)
    np.minimum(numerators, (source - 1) * denominator, out=numerators)
    if op.mode == "linear":
        first, remainder = np.divmod(numerators, denominator)
        weight = np.where(remainder, remainder / denominator, 0.5).astype(np.float32)
        return Taps(first, first + np.sign(remainder), weight)
    numerators += rounding_offset(op.rounding, denominator)
    nearest = numerators // denominator
    return Taps(nearest, nearest, np.zeros(len(nearest), np.float32))


def rounding_offset(rounding: Rounding, denominator: int) -> int:
    """What to add to a numerator, so that rounding down then rounds as wanted."""
    return {
        "floor": 0,
        "ceil": denominator - 1,
        "round_prefer_floor": (denominator - 1) // 2,
        "round_prefer_ceil": denominator // 2,
    }[rounding]


def padding_taps(op: Pad, shape: Shape, axis: int) -> Taps:
    before, after = op.pads[axis]
    kept = np.arange(max(-before, 0), shape[axis] - max(-after, 0))
    indices = np.pad(kept, (max(before, 0), max(after, 0)), op.mode)
    return Taps(indices, indices, np.zeros(len(indices), np.float32))
