"""The weights of resizes that blend more than two inputs along an axis: cubic and antialiased ones."""

from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from upfold.support.types import Array


class Bands(NamedTuple):
    """Output `o` is the sum of `x[i] * weights[o, i - first[o]]`, for `i` from `first[o]` through `last[o]`.

    Neither end ever decreases.
    """

    first: NDArray[np.int64]
    last: NDArray[np.int64]
    weights: NDArray[np.float32]

    def apply(self, x: Array, axis: int) -> Array:
        inputs = self.first[:, None] + np.arange(self.weights.shape[1])
        terms = np.moveaxis(x, axis, -1).take(inputs, -1, mode="clip") * self.weights.astype(np.float64)
        sums: Array = terms.sum(-1, where=inputs <= self.last[:, None])
        return np.moveaxis(sums, -1, axis)


@dataclass(frozen=True)
class ResizeFilter:
    """A triangle, or with `cubic` Keys' kernel of that coefficient."""

    cubic: float | None = None
    antialias: bool = False  # widen the kernel by as much as the axis shrinks
    exclude_outside: bool = False  # drop the taps beyond the ends, which otherwise read the end

    def __str__(self) -> str:
        return "antialiased " * self.antialias + ("linear" if self.cubic is None else "cubic")

    @property
    def radius(self) -> int:
        return 1 if self.cubic is None else 2

    def most_taps(self, shrink: float) -> int:
        return ceil(2 * self.radius * self._width(shrink))

    def bands(self, numerators: NDArray[np.int64], denominator: int, source: int, shrink: float) -> Bands:
        """For outputs at `numerators / denominator`, of which each stands for `shrink` inputs."""
        whole, remainder = np.divmod(
            np.clip(numerators, -denominator, source * denominator)[:, None], denominator
        )
        fraction, width, taps = remainder / denominator, self._width(shrink), self.most_taps(shrink)
        # A tap at the kernel's very edge has no weight, and is left out.
        offsets = np.floor(fraction - self.radius * width).astype(np.int64) + 1 + np.arange(taps)
        last_offset = np.minimum(
            np.ceil(fraction + self.radius * width).astype(np.int64) - 1, offsets[:, -1:]
        )
        weights, inputs = self._kernel(np.abs(offsets - fraction) / width), whole + offsets
        inside = np.clip(inputs, 0, source - 1)
        weights *= (offsets <= last_offset) & ((inputs == inside) | (not self.exclude_outside))
        totals = weights.sum(1, keepdims=True)
        weights /= np.where(totals, totals, 1)
        places = inside - inside[:, :1] + taps * np.arange(len(inside))[:, None]
        merged = np.bincount(places.ravel(), weights.ravel(), weights.size).reshape(weights.shape)
        return Bands(
            inside[:, 0], np.clip(whole + last_offset, 0, source - 1)[:, 0], merged.astype(np.float32)
        )

    def _width(self, shrink: float) -> float:
        return max(shrink, 1) if self.antialias else 1

    def _kernel(self, distance: NDArray[np.float64]) -> NDArray[np.float64]:
        """Within the radius."""
        if (a := self.cubic) is None:
            return 1 - distance
        near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
        return np.where(distance <= 1, near, a * (distance - 1) * (distance - 2) ** 2)
