"""A convolution as one matrix product, whose rows are positions and whose columns are phases and channels.

The columns come in blocks. Each block sums only over the taps that some phase in it has, and the others get
weights of zero there. So one kernel covers the range from a product for each phase to one for all.
"""

from dataclasses import dataclass
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from upfold.algorithms.phases import Taps
from upfold.backends.gpu.codegen.memory import ACCESS_BYTES
from upfold.backends.gpu.kernels.sums import LONGEST_PLAIN_SUM
from upfold.backends.gpu.kernels.windows import unpadded_phases
from upfold.ir.ops.convolution import Convolution
from upfold.support.lazy import cached_property
from upfold.support.types import Array

# The depth of a block is padded to a multiple of this, so that any tiling can take whole steps.
MOST_UNITS = 8
# The largest weight of an output channel is scaled to about this power of two, to suit float16.
_FLOAT16_EXPONENT = 14
# Tensor cores round toward zero, which makes a sum's error grow with its length. Float16 can bear more.
_LONGEST_SPLIT_SUM, _LONGEST_FLOAT16_SUM = 192, 16384


class Block(NamedTuple):
    first_phases: tuple[int, ...]  # along Z, Y and X
    last_phases: tuple[int, ...]
    starts: tuple[tuple[int, ...], ...]  # along each axis, the input offsets at which chunks of taps start


class PackedMatrix(NamedTuple):
    weights: Array  # (group, unit, tap in chunk, ...)
    chunks: Array  # for each: its input's offset along Z, Y and X
    blocks: Array  # for each: its first unit and their count, the same of chunks, then its last phases
    bias: Array  # (group, column), like the next
    factors: Array | None  # what undoes the scaling of float weights, or the shift of 8-bit ones


@dataclass(frozen=True)
class Matrix:
    """The depth comes in units of 16 bytes. `run` neighbouring taps along X share their inputs' loads.

    `dtype` is that of the products' inputs: 8-bit and float16 ones are for tensor cores. So is float32 with
    `split`: they multiply only its first 11 bits, and a second product, in bfloat16, adds what that left out.
    """

    op: Convolution
    dtype: str
    split: bool
    block_columns: int
    run: int
    planar: bool  # then the phases along X are neighbours, as they are in the output

    @cached_property
    def phases(self) -> tuple[tuple[Taps, ...], ...]:
        return unpadded_phases(self.op)

    @property
    def strides(self) -> tuple[int, ...]:
        """Of the output, along Z, Y and X."""
        return tuple(map(len, self.phases))

    @property
    def channels(self) -> int:
        return self.op.out_channels // self.op.groups

    @property
    def depth(self) -> int:
        return self.op.in_channels // self.op.groups

    @property
    def columns(self) -> int:
        return prod(self.strides) * self.channels

    @property
    def column_axes(self) -> tuple[int, ...]:
        """From outer to inner: 0 to 2 for the phases along Z, Y and X, and 3 for the channel."""
        return (0, 1, 3, 2) if self.planar else (0, 1, 2, 3)

    @property
    def column_extents(self) -> list[int]:
        return [(*self.strides, self.channels)[axis] for axis in self.column_axes]

    @property
    def unit(self) -> int:
        """Channels in a unit."""
        return ACCESS_BYTES // np.dtype(self.dtype).itemsize

    @property
    def for_tensor_cores(self) -> bool:
        return self.split or self.unit > 4

    @property
    def lines(self) -> int:
        """How many units of weights a column has for each unit of inputs."""
        return self.run * (1 + self.split)

    @property
    def gap(self) -> int:
        return max(taps.gap for taps in self.phases[2])

    @property
    def halo(self) -> int:
        """How many more positions than it makes a run reads."""
        return (self.run - 1) * self.gap

    @cached_property
    def blocks(self) -> list[Block]:
        blocks: dict[tuple[tuple[int, ...], ...], Block] = {}
        used = [
            tuple(tuple(sorted(set(along.tolist()))) for along in self._columns(start)[:3])
            for start in range(0, self.columns, self.block_columns)
        ]
        for phases in set(used):
            z, y, x = (
                sorted({offset for phase in along for offset in _offsets(axis[phase])})
                for axis, along in zip(self.phases, phases, strict=True)
            )
            ends = (tuple(along[end] for along in phases) for end in (0, -1))
            blocks[phases] = Block(*ends, (tuple(z), tuple(y), self._run_starts(x)))  # type: ignore[call-arg]
        return [blocks[phases] for phases in used]

    def unit_count(self, block: Block) -> int:
        return prod(map(len, block.starts)) * -(-self.depth // self.unit)

    @property
    def piece_units(self) -> int:
        """Longer float sums are taken in pieces, so that rounding errors do not pile up."""
        plain = _LONGEST_FLOAT16_SUM if self.dtype == "float16" else LONGEST_PLAIN_SUM
        return max((_LONGEST_SPLIT_SUM if self.split else plain) // (self.unit * self.run), 1)

    @cached_property
    def sums_in_pieces(self) -> bool:
        return not self.op.integer and max(map(self.unit_count, self.blocks)) > self.piece_units

    @cached_property
    def spreads(self) -> bool:
        """Whether a sum can be NaN where the definition's is not: by a tap of zero, or a split infinity."""
        taps = prod(sum(taps.count for taps in axis) for axis in self.phases)
        taken = sum(
            prod(map(len, block.starts)) * self.run * min(self.block_columns, self.columns - start)
            for start, block in zip(range(0, self.columns, self.block_columns), self.blocks, strict=True)
        )
        return not self.op.integer and (self.split or taken > taps * self.channels)

    @cached_property
    def weight(self) -> Array:
        """(group, channel, z, y, x, depth), as the products take it but in float32 or int16."""
        op = self.op
        grouped = op.grouped_weight()
        grouped = grouped.reshape(*grouped.shape[:3], *[1] * (6 - grouped.ndim), *grouped.shape[3:])
        weight = np.moveaxis(grouped, 1, -1)
        if self.dtype == "float16" and self._factors is not None:
            weight = weight / self._factors[:, :, None, None, None, None]
        return np.ascontiguousarray(weight)

    @cached_property
    def _factors(self) -> Array | None:
        """For each group and channel."""
        weight = np.moveaxis(self.op.grouped_weight(), 2, 1).reshape(self.op.groups, self.channels, -1)
        if self.dtype == "float16" and not fits_float16(weight):
            exponents = np.frexp(np.abs(weight).max(axis=2))[1]
            scales: Array = np.ldexp(np.float32(1), np.maximum(exponents - _FLOAT16_EXPONENT, -126))
            return scales
        if self.dtype in ("uint8", "int8"):
            shifts: Array = np.maximum(weight.max(axis=2) - 127, 0) + np.minimum(weight.min(axis=2) + 128, 0)
            return shifts.astype(np.int32) if shifts.any() else None
        return None

    @cached_property
    def packed(self) -> PackedMatrix:
        op, factors, sum_dtype = self.op, self._factors, np.int32 if self.op.integer else np.float32
        bias = np.zeros(op.out_channels, sum_dtype) if op.bias is None else op.bias.astype(sum_dtype)
        # Index -1 picks the zero that this appends.
        weight = np.pad(self.weight, [(0, 0), (0, 0), (0, 1), (0, 1), (0, 1), (0, -self.depth % self.unit)])
        parts, blocks, biases, by_column, first = [], [], [], [], 0
        chunks: list[tuple[int, ...]] = []
        for index, block in enumerate(self.blocks):
            *phases, channel = self._columns(index * self.block_columns, padded=True)
            taps = self._taps(weight, block, phases, channel)
            biases.append(bias.reshape(op.groups, -1)[:, channel])
            if op.integer and self.for_tensor_cores:
                # The inputs keep their zero point, so each sum starts without its share.
                biases[-1] = biases[-1] - op.input_zero * taps.sum(axis=(1, 2, 4), dtype=np.int32)
            if factors is not None:
                by_column.append(factors[:, channel])
                taps = taps - by_column[-1][:, None, None, :, None] if op.integer else taps
            parts.append(taps.astype("int8" if op.integer and self.for_tensor_cores else self.dtype))
            starts = [(*start, 0) for start in product(*block.starts)]
            blocks.append((first, self.unit_count(block), len(chunks), len(starts), *block.last_phases, 0))
            chunks += starts
            first += taps.shape[1]
        weights = np.concatenate(parts, axis=1)
        if self.split:
            weights = _split(weights)
        return PackedMatrix(
            np.ascontiguousarray(weights if self.for_tensor_cores else weights.swapaxes(3, 4)),
            np.array([*chunks, (0, 0, 0, 0)]),
            np.array(blocks),
            np.concatenate(biases, axis=1),
            np.concatenate(by_column, axis=1) if by_column else None,
        )

    def _taps(self, weight: Array, block: Block, phases: list[Array], channel: Array) -> Array:
        """One block's weights as (group, unit, tap in run, column, channel in unit)."""
        offsets = (
            *block.starts[:2],
            [start + i * self.gap for start in block.starts[2] for i in range(self.run)],
        )
        z, y, x = (
            np.array(
                [[_offsets(taps).get(offset, -1) for taps in axis] for offset in along], np.intp
            ).reshape(len(along), len(axis))[:, phase]
            for axis, along, phase in zip(self.phases, offsets, phases, strict=True)
        )
        taps = weight[:, channel, z[:, None, None], y[:, None], x]
        groups, units = len(weight), weight.shape[-1] // self.unit
        chunks = prod(map(len, block.starts))
        taps = taps.reshape(groups, chunks, self.run, self.block_columns, units, self.unit)
        taps = np.moveaxis(taps, 4, 2)[:, *self._order(block)]
        return np.pad(taps, [(0, 0), (0, -(chunks * units) % MOST_UNITS), (0, 0), (0, 0), (0, 0)])

    def _order(self, block: Block) -> tuple[Array, Array]:
        """The chunk and the unit of channels at each depth.

        Each cache line of channels goes through all taps in turn, so its inputs are still in the cache.
        """
        shape = (prod(map(len, block.starts)), -(-self.depth // self.unit))
        chunks, units = np.indices(shape).reshape(2, -1)
        order = np.argsort(units // MOST_UNITS, kind="stable")
        return chunks[order], units[order]

    def _columns(self, start: int, padded: bool = False) -> list[Array]:
        """The phases along Z, Y and X and the channel of each column in a block. Padding repeats the last."""
        stop = start + self.block_columns
        numbers = np.minimum(np.arange(start, stop if padded else min(stop, self.columns)), self.columns - 1)
        parts = np.unravel_index(numbers, self.column_extents)
        return [parts[self.column_axes.index(axis)] for axis in range(4)]

    def _run_starts(self, offsets: list[int]) -> tuple[int, ...]:
        starts: list[int] = []
        covered: set[int] = set()
        for offset in offsets:
            if offset not in covered:
                starts.append(offset)
                covered.update(range(offset, offset + self.run * self.gap, self.gap))
        return tuple(starts)


def fits_float16(weight: Array) -> bool:
    with np.errstate(over="ignore"):
        return bool((weight.astype(np.float16) == weight).all())


def _split(weights: Array) -> Array:
    """Each tap's line as two: the weights' first 11 bits, then those and the rest as pairs of bfloat16."""
    first = _rounded(weights, 13)
    pairs = _rounded(first.view(np.float32), 16) >> 16 | _rounded(weights - first.view(np.float32), 16)
    return np.stack([first, pairs], axis=3)


def _rounded(values: Array, bits: int) -> Array:
    """The bits of float32 values, of which so many at the end are zero."""
    rounded: Array = (values.view(np.uint32) + (1 << bits - 1)) >> bits << bits
    return rounded


def _offsets(taps: Taps) -> dict[int, int]:
    """For each input offset of a phase, the index into the kernel."""
    return {taps.in_offset + j * taps.gap: index for j, index in enumerate(taps.indices)}
