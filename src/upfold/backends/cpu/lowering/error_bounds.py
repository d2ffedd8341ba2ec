"""What a Winograd pass needs to know of its weights, to find and redo inaccurate pixels.

An upper estimate of a pixel's rounding error is a weighted norm of its tile's inputs. A lower bound on the
layer on absolute values is a weighted sum of the sizes of its window's. This works out both sets of factors.
"""

from collections.abc import Sequence
from functools import cache
from itertools import product
from math import prod, sqrt
from typing import Any

import numpy as np

from upfold.algorithms.phases import Chunks, Taps, chunk_taps, chunk_weights, taps_present
from upfold.backends.cpu.codegen.records import Packed, Single, aligned_copy, aligned_empty
from upfold.backends.cpu.kernels.correlation import pack_chunks
from upfold.backends.cpu.kernels.lattice import Lattice
from upfold.backends.cpu.kernels.range_watch import Bounds, Watched
from upfold.backends.cpu.kernels.repair import Phase, TilePixel
from upfold.backends.cpu.kernels.winograd import transforms
from upfold.support.types import Array

# What upfold promises at each position.
_TOLERANCE = 1e-4
# Transformed weights may overflow from here on, and then every pixel is redone.
_MOST_WEIGHT = 1e30
# An input is heavy if its error's variance is this share of the worst one's. It gives the closest estimates.
_HEAVY_SHARE = 0.25
_SLICE = 1 << 16  # weights at a time, so that they stay in cache
_FLOAT32 = np.finfo(np.float32)


class ErrorBounds:
    """`rounding` is the relative error of one of the pass's sums."""

    def __init__(
        self, lattice: Lattice, taps: Sequence[Taps], chunks: Sequence[Chunks], rounding: float
    ) -> None:
        self._lattice, self._taps, self._chunks, self._rounding = lattice, taps, chunks, rounding
        # Along Y and X, how many of a chunk's first taps some stacked phases may lack.
        self._skipped = tuple(
            int(axis.lacking > 0 and length > 1) for axis, length in zip(taps[1:], lattice.taps, strict=True)
        )
        self.watched = _watched(lattice, self._skipped)

    def usual_doubts(self, terms: int, columns: int) -> float:
        """How many of a tile's pixels stay in doubt, with random weights and inputs after ReLU."""
        phases, taps = prod(axis.stacked or 1 for axis in self._taps), prod(self._lattice.taps)
        noise = 1 / sqrt(columns / phases)
        # A probe counts with the least of its weights, and an input with the largest of its errors.
        least = 0.32 * terms * (taps * phases) ** (-0.75 * noise) * max(1 - 2.5 / sqrt(terms), 0.2)
        error = 0.71 * sqrt(terms * taps) * (1 + 1.5 * noise) * _margin(noise) * self._rounding / _TOLERANCE
        return int(np.count_nonzero(_even_gains(self._lattice) * error > least))

    def pack(self, weight: Array, lanes: int) -> Packed:
        """The `Bounds` for one group's weights, which are (depth, columns, z, y, x)."""
        present = taps_present(self._taps)
        # From here on as (depth, phase, column, z, y, x).
        weight = weight.reshape(len(weight), len(present), -1, *weight.shape[2:])
        absolute = np.abs(weight)
        strengths = np.einsum("dpczyx->dc", absolute, dtype=np.float64)
        sizes, length = _projected(absolute, strengths.sum(axis=0))
        energies, points = self._energies(weight)
        energies *= _margins(weight, strengths) ** 2
        gains, light = _gains(self._lattice, points)

        largest = energies.max() or 1
        on_squares = [
            np.where(energies > 0, np.maximum(energies / largest * share, _FLOAT32.tiny), 0)
            for share in (1, light)
        ]
        # A phase without weights has no error either.
        least = sizes[:, sizes.any(axis=(0, 2, 3, 4))].min(axis=1, initial=_FLOAT32.max)
        on_probes = chunk_weights(least, self._chunks)[:, 0, self._skipped[0] :, self._skipped[1] :].min(
            axis=(1, 2)
        )
        factors = [_in_vectors(row, lanes) for row in (*on_squares, on_probes)]
        scale = self._rounding * sqrt(largest) * gains.max() * length / _TOLERANCE
        pixels = [
            TilePixel.words(row=row, column=column, share=Single.word(gains[row, column] / gains.max()))
            for row, column in sorted(np.ndindex(gains.shape), key=lambda pixel: -gains[pixel])
        ]
        phases = [self._phase(i, weight[:, i], sizes[:, i], present[i], lanes) for i in range(len(present))]
        if len(phases) > 1:
            # A little less, so that whatever passes it would pass each phase, however the sums round.
            phases.insert(0, self._phase(0, weight[:, 0, :0], 0.99 * least, present.max(axis=0), lanes))
        return Bounds.pack(
            factors=aligned_copy(np.stack(factors, axis=-2), np.float32),
            scale=Single.word(scale if sqrt(largest) < _MOST_WEIGHT else np.inf),
            pixels=Packed([word for pixel in pixels for word in pixel]),
            pixel_count=len(pixels),
            phases=Packed([word for phase in phases for word in phase]),
            phase_count=len(phases),
        )

    def _energies(self, weight: Array) -> tuple[Array, Array]:
        """A factor for each chunk and channel, and one for each point.

        Their product bounds the squared norm of those transformed weights, in every phase.
        """
        kernel, step, parts = _kernel(self._lattice), max(_SLICE // weight[0].size, 1), []
        for start in range(0, len(weight), step):
            taps = chunk_weights(weight[start : start + step], self._chunks).astype(np.float64)
            taps = np.moveaxis(taps.reshape(len(taps), -1, *taps.shape[4:]), 1, 3)
            products = taps @ taps.swapaxes(-1, -2)
            parts.append(np.einsum("...pt,pt->...p", kernel @ products, kernel).max(axis=2))
        squares = np.concatenate(parts, axis=1)
        points, even = squares.sum(axis=(0, 1)), (kernel**2).sum(axis=1)
        # No point counts as nearly free of error, for one odd channel would then have a huge factor.
        points = points / ((points / even).max() or 1) + 0.01 * even
        return (squares / points).max(axis=-1), points

    def _phase(self, index: int, weight: Array, sizes: Array, present: Array, lanes: int) -> list[Any]:
        """The words of a `Phase`."""
        singles, columns = [chunk_taps(axis, 1) for axis in self._taps], weight.shape[1]
        starts = list(product(*(axis.starts for axis in singles)))
        sizes = chunk_weights(sizes, singles)[:, 0, 0, 0]
        order = [tap for tap in np.argsort(-sizes.sum(axis=1), kind="stable") if present.flat[tap]]
        indices = list(product(*(axis.indices for axis in self._taps)))
        by_tap = aligned_empty(len(order) * len(weight) * columns, np.float32).reshape(
            len(order), *weight.shape[:2]
        )
        for matrix, tap in zip(by_tap, order, strict=True):
            matrix[...] = weight[..., *indices[tap]]
        return Phase.words(
            first=index * columns,
            stop=(index + 1) * columns,
            taps=pack_chunks([starts[tap] for tap in order]),
            tap_count=len(order),
            sizes=aligned_copy(_in_vectors(sizes[order], lanes), np.float32),
            weights=by_tap,
        )


@cache
def _watched(lattice: Lattice, skipped: tuple[int, int]) -> Watched:
    """The probes are the fewest inputs of which each output reads one, by a tap that is not `skipped`."""
    rows, columns = (
        [min(first + length - 1, outputs - 1 + skip) for first in range(0, outputs, length - skip)]
        for outputs, length, skip in zip(lattice.outputs, lattice.taps, skipped, strict=True)
    )
    heavy = np.argwhere(_heavy(lattice).reshape(lattice.inputs)).tolist()
    return Watched(tuple(product(rows, columns)), tuple((y, x) for y, x in heavy))


@cache
def _kernel(lattice: Lattice) -> Array:
    """From a chunk's taps to the points."""
    down, across = transforms(lattice)
    return np.kron(down.kernel, across.kernel)


def _variances(lattice: Lattice, points: Array) -> Array:
    """What each input adds to the variance of each pixel's error, given the weights' squares by point."""
    down, across = transforms(lattice)
    result: Array = (np.kron(down.inverse, across.inverse) ** 2 * points) @ np.kron(
        down.data, across.data
    ) ** 2
    return result


def _even_points(lattice: Lattice) -> Array:
    """For taps of equal strength, whose squares add up to 1."""
    result: Array = (_kernel(lattice) ** 2).mean(axis=1)
    return result


@cache
def _heavy(lattice: Lattice) -> Array:
    worst = _variances(lattice, _even_points(lattice)).max(axis=0)
    result: Array = worst >= _HEAVY_SHARE * worst.max()
    return result


def _gains(lattice: Lattice, points: Array) -> tuple[Array, float]:
    """From the root of a tile's energy to each pixel's error, and what a light input's square counts."""
    variances, heavy = _variances(lattice, points), _heavy(lattice)
    light = 1.0 if heavy.all() else min(variances[:, ~heavy].max() / variances[:, heavy].max(), 1)
    return np.sqrt((variances / np.where(heavy, 1, light)).max(axis=1)).reshape(lattice.outputs), light


@cache
def _even_gains(lattice: Lattice) -> Array:
    """From the size of inputs that are all alike."""
    gains, light = _gains(lattice, _even_points(lattice))
    return gains * sqrt(np.where(_heavy(lattice), 1, light).sum())


def _margin(noise: Any) -> Any:
    """By how much an error may pass its estimate. `noise` is 1 over the root of the columns that share it.

    On inputs made to provoke it, errors reached 0.7 of this.
    """
    return 2 + 2.3 * noise


def _margins(weight: Array, strengths: Array) -> Array:
    """For each channel. Equal columns round alike, and the errors of equal channels add up."""
    totals = np.einsum("dpczyx->dc", weight, dtype=np.float64)
    _, kinds, copies = np.unique(totals.sum(axis=0), return_inverse=True, return_counts=True)
    shares = strengths**2 / np.maximum((strengths**2).sum(axis=1, keepdims=True), np.finfo(np.float64).tiny)
    noise = np.sqrt((shares**2 * copies[kinds]).sum(axis=1))
    repeats = np.unique(totals.sum(axis=1)[strengths.any(axis=1)], return_counts=True)[1].max(initial=1)
    result: Array = _margin(noise) * max(sqrt(repeats) / 4, 1)
    return result


def _projected(sizes: Array, strengths: Array) -> tuple[Array, float]:
    """The weights' sizes, projected on one vector of columns, and that vector's length.

    Any vector gives a lower bound on the norm, and one that favours the strong columns gives a close one. Its
    elements are at least 1, so that a projected product is zero only if all products are.
    """
    vector = np.maximum(4 * strengths / (strengths.mean() or 1), 1).astype(np.float32)
    projected = np.einsum("dpc...,c->dp...", sizes, vector)
    return np.minimum(projected, _FLOAT32.max), float(np.linalg.norm(vector))


def _in_vectors(factors: Array, lanes: int) -> Array:
    """(..., channel) as `vectors_between` passes them. Where the last vector overlaps, it holds zeros."""
    depth = factors.shape[-1]
    at = depth if depth < lanes else depth - depth % lanes
    zeros = np.zeros((*factors.shape[:-1], -depth % lanes))
    padded = np.concatenate([factors[..., :at], zeros, factors[..., at:]], axis=-1)
    return padded.reshape(*factors.shape[:-1], -(-depth // lanes), lanes)
