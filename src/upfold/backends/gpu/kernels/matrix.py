"""A convolution as one matrix product, whose rows are positions and whose columns are phases and channels.

The columns come in blocks. Each block sums only over the taps that some phase in it has, and the others get
weights of zero there. So one kernel covers the range from a product for each phase to one for all.
"""

from dataclasses import dataclass
from math import gcd, prod
from typing import Literal, NamedTuple

import numpy as np

from upfold.algorithms.phases import Taps
from upfold.backends.gpu.codegen.memory import ACCESS_BYTES
from upfold.backends.gpu.kernels.sums import LONGEST_PLAIN_SUM
from upfold.backends.gpu.kernels.windows import Geometry
from upfold.backends.items import item_bytes
from upfold.support.integers import ceil_div
from upfold.support.lazy import cached_property
from upfold.support.types import Array

# The depth of a block is padded to a multiple of this, so that any tiling can take whole steps.
MOST_UNITS = 8
QUAD = 4  # lanes of the tensor cores that share a row of sums
# Tensor cores round toward zero, which makes a sum's error grow with its length. Rounded operands bear more.
_LONGEST_SPLIT_SUM, LONGEST_ROUNDED_SUM = 192, 16384

# How float32 is multiplied. Tensor cores take only its first 11 bits, which is "cut". With "split", a second
# product, in bfloat16, adds what that left out.
Floats = Literal["whole", "split", "cut"]


class Block(NamedTuple):
    first_phases: tuple[int, ...]  # along Z, Y and X
    last_phases: tuple[int, ...]
    starts: tuple[tuple[int, ...], ...]  # along each axis, the input offsets at which chunks of taps start


@dataclass(frozen=True)
class Matrix:
    """The depth comes in units of 16 bytes. `run` neighbouring taps along X share their inputs' loads.

    `dtype` is that of the products' inputs: those of one and two bytes are for tensor cores.
    """

    op: Geometry
    dtype: str
    floats: Floats
    block_columns: int
    run: int
    planar: bool  # then the phases along X are neighbours, as they are in the output
    shares: int = 1  # work-groups that each take a part of the depth
    lane_run: int = 0  # neighbouring columns that a lane stores from its registers; 0 if it does not

    @property
    def split(self) -> bool:
        return self.floats == "split"

    @property
    def strides(self) -> tuple[int, ...]:
        """Of the output, along Z, Y and X."""
        return tuple(map(len, self.op.phases))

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
        return ACCESS_BYTES // item_bytes(self.dtype)

    @property
    def for_tensor_cores(self) -> bool:
        return self.floats != "whole" or self.unit > 4

    @property
    def loads(self) -> int:
        """For a unit of inputs, unless one copy takes it whole."""
        piece = 1 if self.planar else gcd(self.depth, self.unit)
        return 0 if piece == self.unit else self.unit // piece

    @property
    def lines(self) -> int:
        """How many units of weights a column has for each unit of inputs."""
        return self.run * (1 + self.split)

    @property
    def gap(self) -> int:
        return max(taps.gap for taps in self.op.phases[2])

    @property
    def halo(self) -> int:
        """How many more positions than it makes a run reads."""
        return (self.run - 1) * self.gap

    @cached_property
    def blocks(self) -> list[Block]:
        blocks: dict[tuple[tuple[int, ...], ...], Block] = {}
        used = [
            tuple(tuple(sorted(set(along.tolist()))) for along in self.block_places(start)[:3])
            for start in range(0, self.columns, self.block_columns)
        ]
        for phases in set(used):
            z, y, x = (
                sorted({offset for phase in along for offset in tap_offsets(axis[phase])})
                for axis, along in zip(self.op.phases, phases, strict=True)
            )
            ends = (tuple(along[end] for along in phases) for end in (0, -1))
            blocks[phases] = Block(*ends, (tuple(z), tuple(y), self._run_starts(x)))  # type: ignore[call-arg]
        return [blocks[phases] for phases in used]

    @cached_property
    def has_equal_blocks(self) -> bool:
        return len(set(self.blocks)) == 1

    @cached_property
    def has_one_chunk(self) -> bool:
        """The same in all blocks."""
        starts, *others = {block.starts for block in self.blocks}
        return not others and prod(map(len, starts)) == 1

    def unit_count(self, block: Block) -> int:
        return prod(map(len, block.starts)) * ceil_div(self.depth, self.unit)

    @cached_property
    def unit_counts(self) -> list[int]:
        return list(map(self.unit_count, self.blocks))

    @cached_property
    def store_lanes(self) -> int:
        """Neighbouring channels that one store can take."""
        return gcd(self.channels, self.block_columns, self.unit, 8)

    @cached_property
    def most_units(self) -> int:
        """That one work-group sums."""
        return ceil_div(max(self.unit_counts), self.shares)

    def padded_units(self, block: Block) -> int:
        return self.unit_count(block) + -self.unit_count(block) % (MOST_UNITS * self.shares)

    @property
    def has_factors(self) -> bool:
        """Whether each column's weights are scaled to suit float16, or shifted to suit int8."""
        return self.dtype in ("float16", "uint8", "int8") and not self.op.narrow

    @property
    def piece_units(self) -> int:
        """Longer float sums are taken in pieces, so that rounding errors do not pile up."""
        plain = LONGEST_ROUNDED_SUM if self.for_tensor_cores else LONGEST_PLAIN_SUM
        return max((_LONGEST_SPLIT_SUM if self.split else plain) // (self.unit * self.run), 1)

    @cached_property
    def sums_in_pieces(self) -> bool:
        return not self.op.integer and self.most_units > self.piece_units

    @cached_property
    def spreads(self) -> bool:
        """Whether a sum can be NaN where the definition's is not: by a tap of zero, or a split infinity."""
        taps = prod(sum(taps.count for taps in axis) for axis in self.op.phases)
        taken = sum(
            prod(map(len, block.starts)) * self.run * min(self.block_columns, self.columns - start)
            for start, block in zip(range(0, self.columns, self.block_columns), self.blocks, strict=True)
        )
        return not self.op.integer and (self.split or taken > taps * self.channels)

    def block_places(self, start: int, padded: bool = False) -> list[Array]:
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


def tap_offsets(taps: Taps) -> dict[int, int]:
    """For each input offset of a phase, the index into the kernel."""
    return {taps.in_offset + j * taps.gap: index for j, index in enumerate(taps.indices)}
