"""What a Winograd pass needs to know of its weights, to find and redo inaccurate pixels.

An upper estimate of a pixel's rounding error is a weighted norm of its tile's inputs. A lower bound on the
layer on absolute values is a weighted sum of the sizes of its window's. This works out both sets of factors.
"""

from collections.abc import Sequence
from itertools import product
from math import prod, sqrt

import numpy as np

from upfold.algorithms.phases import Chunks, Taps, chunk_taps, chunk_weights, taps_present
from upfold.backends.cpu.codegen.records import Packed, Single, aligned_copy
from upfold.backends.cpu.kernels.correlation import pack_chunks
from upfold.backends.cpu.kernels.lattice import Lattice
from upfold.backends.cpu.kernels.range_watch import Bounds, Probes
from upfold.backends.cpu.kernels.repair import Phase, TilePixel
from upfold.backends.cpu.kernels.winograd import transforms
from upfold.ops.base import Array

# What upfold promises at each position.
_TOLERANCE = 1e-4
# Transformed weights may overflow from here on, and then every pixel is redone.
_MOST_WEIGHT = 1e30
_FLOAT32 = np.finfo(np.float32)


def find_probes(lattice: Lattice, taps: Sequence[Taps]) -> Probes:
    """The fewest inputs of which each output reads one, through a tap that all stacked phases have."""
    rows, columns = (
        tuple(min(first + length - 1, outputs - 1 + skipped) for first in range(0, outputs, length - skipped))
        for outputs, length, skipped in zip(
            lattice.outputs, lattice.taps, _skipped(lattice, taps), strict=True
        )
    )
    return rows, columns


def pack_bounds(
    weight: Array,
    taps: Sequence[Taps],
    chunks: Sequence[Chunks],
    lattice: Lattice,
    rounding: float,
    lanes: int,
) -> Packed:
    """For one group's `weight`, (depth, columns, z, y, x). `rounding` is the relative error of one sum."""
    present = taps_present(taps)
    # As (depth, phase, column, z, y, x).
    weight = weight.reshape(len(weight), len(present), -1, *weight.shape[2:])
    sizes, lengths = _sizes(weight)
    energies, gains = _errors(weight, chunks, lattice)
    largest = max(energies.max(), np.finfo(np.float64).tiny)
    on_squares = np.where(energies > 0, np.maximum(energies / largest, _FLOAT32.tiny), 0)

    # A phase without weights has no error either.
    live = sizes.any(axis=(0, 2, 3, 4))
    least = chunk_weights(sizes[:, live].min(axis=1, initial=_FLOAT32.max), chunks)[:, 0]
    skipped = _skipped(lattice, taps)
    on_probes = least[:, skipped[0] :, skipped[1] :].min(axis=(1, 2))

    scale = _margin(weight) * rounding * sqrt(largest) * gains.max() * lengths / _TOLERANCE
    order = np.argsort(-gains, axis=None, kind="stable")
    pixels = [
        TilePixel.words(row=row, column=column, share=Single.word(gains[row, column] / gains.max()))
        for row, column in (divmod(int(index), lattice.outputs[1]) for index in order)
    ]
    phases = [
        _phase(index, weight[:, index], sizes[:, index], present[index], taps, lanes)
        for index in range(len(present))
    ]
    factors = np.stack([_in_vectors(on_squares, lanes), _in_vectors(on_probes, lanes)], axis=-2)
    return Bounds.pack(
        factors=aligned_copy(factors, np.float32),
        scale=Single.word(scale if sqrt(largest) < _MOST_WEIGHT else np.inf),
        pixels=Packed([word for pixel in pixels for word in pixel]),
        pixel_count=len(pixels),
        phases=Packed([word for phase in phases for word in phase]),
        phase_count=len(phases),
    )


def _skipped(lattice: Lattice, taps: Sequence[Taps]) -> list[int]:
    """Along Y and X, how many of a chunk's first taps some stacked phases may lack."""
    return [int(axis.lacking > 0 and length > 1) for axis, length in zip(taps[1:], lattice.taps, strict=True)]


def _margin(weight: Array) -> float:
    """By how much an error may pass its estimate. The fewer columns it is a norm of, the more it varies."""
    return 1.5 + 4 / sqrt(weight.shape[2])


def _sizes(weight: Array) -> tuple[Array, float]:
    """The weights' sizes, projected on one vector of columns, and that vector's length.

    Any vector gives a lower bound on the norm, and one that favours the strong columns gives a close one. Its
    elements are at least 1, so that a projected product is zero only if all products are.
    """
    absolute = np.abs(weight)
    strength = absolute.sum(axis=(0, 1, 3, 4, 5), dtype=np.float64)
    vector = np.maximum(4 * strength / (strength.mean() or 1), 1).astype(np.float32)
    sizes = np.einsum("dpc...,c->dp...", absolute, vector)
    return np.minimum(sizes, _FLOAT32.max), float(np.linalg.norm(vector))


def _errors(weight: Array, chunks: Sequence[Chunks], lattice: Lattice) -> tuple[Array, Array]:
    """An energy for each chunk and channel, and a gain for each pixel of a tile.

    An input of 1 adds at most `energy * gain**2` to the variance of the pixel, over that of one sum.
    """
    down, across = transforms(lattice)
    kernel, count = np.kron(down.kernel, across.kernel), prod(lattice.taps)
    parts = []
    for some in _slices(weight):
        taps = chunk_weights(some, chunks).astype(np.float64)
        taps = np.moveaxis(taps.reshape(len(taps), count, *some.shape[:3]), 1, 3)
        parts.append(((kernel @ (taps @ taps.swapaxes(-1, -2))) * kernel).sum(axis=-1).max(axis=2))
    # The squared norm of the transformed weights, as (chunk, channel, point).
    squares = np.concatenate(parts, axis=1)
    typical = squares.sum(axis=(0, 1))
    even = (kernel**2).sum(axis=1)
    # No point counts as nearly free of error, for one odd channel would then have a huge energy.
    typical = typical / ((typical / even).max() or 1) + 0.01 * even
    variance = (np.kron(down.inverse, across.inverse) ** 2 * typical) @ np.kron(down.data, across.data) ** 2
    return (squares / typical).max(axis=-1), np.sqrt(variance.max(axis=1)).reshape(lattice.outputs)


def _slices(weight: Array) -> list[Array]:
    """A few input channels at a time, which stay in cache."""
    step = max((1 << 16) // weight[0].size, 1)
    return [weight[start : start + step] for start in range(0, len(weight), step)]


def _phase(
    index: int, weight: Array, sizes: Array, present: Array, taps: Sequence[Taps], lanes: int
) -> list[object]:
    """The words of a `Phase`."""
    singles = [chunk_taps(axis, 1) for axis in taps]
    starts = list(product(*(axis.starts for axis in singles)))
    sizes, columns = chunk_weights(sizes, singles)[:, 0, 0, 0], weight.shape[1]
    order = [tap for tap in np.argsort(-sizes.sum(axis=1), kind="stable") if present.flat[tap]]
    return Phase.words(
        first=index * columns,
        stop=(index + 1) * columns,
        taps=pack_chunks([starts[tap] for tap in order]),
        tap_count=len(order),
        sizes=aligned_copy(_in_vectors(sizes[order], lanes), np.float32),
        weights=aligned_copy(chunk_weights(weight, singles)[order], np.float32),
    )


def _in_vectors(factors: Array, lanes: int) -> Array:
    """(..., channel) as `vectors_between` passes them. Where the last vector overlaps, it holds zeros."""
    depth = factors.shape[-1]
    at = depth if depth < lanes else depth - depth % lanes
    zeros = np.zeros((*factors.shape[:-1], -depth % lanes))
    padded = np.concatenate([factors[..., :at], zeros, factors[..., at:]], axis=-1)
    return padded.reshape(*factors.shape[:-1], -(-depth // lanes), lanes)
