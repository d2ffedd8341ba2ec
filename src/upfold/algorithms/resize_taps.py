"""Which inputs each output of a resize, or of padding that repeats the input, reads along one axis."""

from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from upfold.support.errors import Error

Mode = Literal["nearest", "linear"]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


class Sampling(NamedTuple):
    """Output `o` of `size` lies at input position `(o * step + start) / denominator`, exactly."""

    size: int
    step: int
    start: int
    denominator: int


class Taps(NamedTuple):
    """Output `o` is `x[first[o]] * (1 - weight[o]) + x[second[o]] * weight[o]`.

    `second` is `first + 1` or `first`, and in a resize neither ever decreases. Where a linear resize reads
    one input twice, the weight is a half: zero would turn an infinity into NaN.
    """

    first: NDArray[np.int64]
    second: NDArray[np.int64]
    weight: NDArray[np.float32]


def exact_numerators(sampling: Sampling, source: int, outputs: slice) -> NDArray[np.int64]:
    """Positions are worked out in integers, so ties are exact and long axes lose nothing."""
    size, step, start, denominator = sampling
    if max(size * step + abs(start), source * denominator) >= 2**63:
        raise Error(f"resizing {source} inputs to {size} takes positions that are past 64 bits")
    numerators = np.arange(*outputs.indices(size), dtype=np.int64)
    numerators *= step
    numerators += start
    return numerators


def taps_at(
    numerators: NDArray[np.int64], denominator: int, source: int, mode: Mode, rounding: Rounding
) -> Taps:
    np.maximum(numerators, 0, out=numerators)
    np.minimum(numerators, (source - 1) * denominator, out=numerators)
    if mode == "linear":
        first, remainder = np.divmod(numerators, denominator)
        weight = np.where(remainder, remainder / denominator, 0.5).astype(np.float32)
        return Taps(first, first + np.sign(remainder), weight)
    numerators += rounding_offset(rounding, denominator)
    nearest = numerators // denominator
    return Taps(nearest, nearest, np.zeros(len(nearest), np.float32))


def rounding_offset(rounding: Rounding, denominator: Any) -> Any:
    """What to add to a numerator, so that rounding down then rounds as wanted."""
    return {
        "floor": 0,
        "ceil": denominator - 1,
        "round_prefer_floor": (denominator - 1) // 2,
        "round_prefer_ceil": denominator // 2,
    }[rounding]
