"""The weights and tables of a convolution as a matrix product."""

from itertools import product
from math import prod

import numpy as np

from upfold.backends.gpu.codegen.memory import bfloat16_bits, rounded_bits
from upfold.backends.gpu.kernels.matrix import MOST_UNITS, QUAD, Block, Matrix, tap_offsets
from upfold.ir.ops.conv import by_group
from upfold.support.types import Array

# The largest weight of an output channel is scaled to about this power of two, to suit float16.
_FLOAT16_EXPONENT = 14
_CUT_BITS = 13  # of a float32, which tensor cores pass over
# The mean share that this takes from an input. The weights make up for it, or layers would shrink the signal.
_CUT_SHARE = 2**-11 * 0.72


def block_tables(matrix: Matrix, dtype: str) -> dict[str, Array]:
    """A block has its first unit and their count, the same of chunks, and then its last phases.

    A chunk has its input's offset along Z, Y and X.
    """
    blocks, first = [], 0
    chunks: list[tuple[int, ...]] = []
    for block in matrix.blocks:
        starts = [(*start, 0) for start in product(*block.starts)]
        blocks.append((first, matrix.unit_count(block), len(chunks), len(starts), *block.last_phases, 0))
        chunks += starts
        first += matrix.padded_units(block)
    return {"blocks": np.array(blocks).astype(dtype), "chunks": np.array([*chunks, (0,) * 4]).astype(dtype)}


def pack_weights(matrix: Matrix, weight: Array, bias: Array | None = None) -> dict[str, Array]:
    """The weights are (group, unit, tap in chunk, ...), and the bias and the factors (group, column)."""
    op, tables = matrix.op, {}
    bias = np.zeros(op.out_channels, op.sum_dtype) if bias is None else bias.astype(op.sum_dtype)
    grouped = by_group(
        weight.astype("int16" if op.integer else "float32", copy=False), op.groups, op.transposed
    )
    weight = np.moveaxis(grouped.reshape(*grouped.shape[:3], *op.kernel), 1, -1)
    factors = _factors(weight) if matrix.has_factors else None
    if factors is not None and not op.integer:
        weight = weight / factors[:, :, None, None, None, None]
    if matrix.spreads:
        tables["plain"] = weight  # (group, channel, z, y, x, depth)
    # Index -1 picks the zero that this appends.
    weight = np.pad(weight, [(0, 0), (0, 0), (0, 1), (0, 1), (0, 1), (0, -matrix.depth % matrix.unit)])
    parts, biases, by_column = [], [], []
    for index, block in enumerate(matrix.blocks):
        *phases, channel = matrix.block_places(index * matrix.block_columns, padded=True)
        taps = _taps(matrix, weight, block, phases, channel)
        biases.append(bias.reshape(op.groups, -1)[:, channel])
        if op.integer and matrix.for_tensor_cores:
            # The inputs keep their zero point, so each sum starts without its share.
            biases[-1] = biases[-1] - op.input_zero * taps.sum(axis=(1, 2, 4), dtype=np.int32)
        if factors is not None:
            by_column.append(factors[:, channel])
            taps = taps - by_column[-1][:, None, None, :, None] if op.integer else taps
        parts.append(_stored(matrix, _by_lanes(matrix, taps)))
    weights = np.concatenate(parts, axis=1)
    if not matrix.for_tensor_cores:
        weights = weights.swapaxes(3, 4)
    if by_column:
        tables["factors"] = np.concatenate(by_column, axis=1)
    return tables | {"weights": weights, "bias": np.hstack(biases)}


def _by_lanes(matrix: Matrix, taps: Array) -> Array:
    """Gives each lane of the tensor cores, which takes two columns in turn, a run of neighbouring ones."""
    if not matrix.lane_run:
        return taps
    columns = np.arange(matrix.block_columns).reshape(-1, QUAD, matrix.lane_run // 2, 2)
    return taps.take(columns.swapaxes(1, 2).ravel(), axis=3)


def _stored(matrix: Matrix, taps: Array) -> Array:
    if matrix.split:
        return _split(taps)
    if matrix.floats == "cut":
        # Hand-made filters stay as they are, and so stay exact on inputs that lose nothing.
        is_short = (rounded_bits(taps, _CUT_BITS) == taps.view(np.uint32)).all()
        return rounded_bits(taps if is_short else taps * np.float32(1 + _CUT_SHARE), _CUT_BITS)
    if matrix.dtype == "bf16":
        return bfloat16_bits(taps)
    return taps.astype("int8" if matrix.op.integer and matrix.for_tensor_cores else matrix.dtype)


def _factors(weight: Array) -> Array:
    """For each group and channel: the scale of float weights, or the shift of 8-bit ones."""
    low, high = weight.min(axis=(2, 3, 4, 5)), weight.max(axis=(2, 3, 4, 5))
    if weight.dtype.kind == "f":
        exponents = np.frexp(np.maximum(-low, high))[1]
        return np.asarray(np.ldexp(np.float32(1), np.maximum(exponents - _FLOAT16_EXPONENT, -126)))
    return np.asarray(np.maximum(high - 127, 0) + np.minimum(low + 128, 0), np.int32)


def _taps(matrix: Matrix, weight: Array, block: Block, phases: list[Array], channel: Array) -> Array:
    """One block's weights as (group, unit, tap in run, column, channel in unit)."""
    across = [start + i * matrix.gap for start in block.starts[2] for i in range(matrix.run)]
    z, y, x = (
        np.array([[tap_offsets(taps).get(at, -1) for taps in axis] for at in along], np.intp).reshape(
            len(along), len(axis)
        )[:, phase]
        for axis, along, phase in zip(matrix.op.phases, (*block.starts[:2], across), phases, strict=True)
    )
    taps = weight[:, channel, z[:, None, None], y[:, None], x]
    chunks, units = prod(map(len, block.starts)), weight.shape[-1] // matrix.unit
    taps = taps.reshape(len(weight), chunks, matrix.run, matrix.block_columns, units, matrix.unit)
    # Each cache line of channels goes through all taps in turn, so its inputs are still in the cache.
    chunk, unit = np.indices((chunks, units)).reshape(2, -1)
    order = np.argsort(unit // MOST_UNITS, kind="stable")
    taps = np.moveaxis(taps, 4, 2)[:, chunk[order], unit[order]]
    return np.pad(taps, [(0, 0), (0, matrix.padded_units(block) - chunks * units), (0, 0), (0, 0), (0, 0)])


def _split(weights: Array) -> Array:
    """Each tap's line as two: the weights' first 11 bits, then those and the rest as pairs of bfloat16."""
    first = rounded_bits(weights, _CUT_BITS)
    pairs = rounded_bits(first.view(np.float32), 16) >> 16 | rounded_bits(
        weights - first.view(np.float32), 16
    )
    return np.stack([first, pairs], axis=3)
