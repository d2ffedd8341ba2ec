"""Depthwise convolution: ordinary or transposed, dilated, and with a depth multiplier."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from upfold.algorithms.phases import Chunks, Taps, chunk_taps, chunk_weights
from upfold.backends.cpu import target as rates
from upfold.backends.cpu.codegen.builder import FLOAT
from upfold.backends.cpu.codegen.records import Packed, aligned_floats
from upfold.backends.cpu.kernels.depthwise import Depthwise, DepthwiseRecord
from upfold.backends.cpu.kernels.kernel import C, N, X, Y, Z
from upfold.backends.cpu.kernels.lattice import Lattice
from upfold.backends.cpu.lowering.basic import Finish, Source, pick_channels_stage
from upfold.backends.cpu.lowering.problem import Method, Problem, Records, Weights, count_tiles
from upfold.backends.cpu.stage import SAME, Box, Call, Input, Stage

_MOST_TAPS_IN_ROW = 32
_CALL_CYCLES = 200


@dataclass(frozen=True)
class DepthwiseMethod(Method):
    outputs: tuple[int, int]  # the tile's rows and columns
    whole_plane: bool  # whether a chunk is all rows of taps, and not just one

    @property
    def name(self) -> str:
        return "depthwise"

    @property
    def lanes_used(self) -> int:
        return self.problem.groups * self.problem.columns

    def lattice(self, phase: tuple[Taps, ...]) -> Lattice:
        _, y, x = phase
        length = max(n for n in range(1, _MOST_TAPS_IN_ROW + 1) if max(x.count, 1) % n == 0)
        return Lattice(
            self.outputs, (max(y.count, 1) if self.whole_plane else 1, length), (y.advance, x.advance)
        )

    def chunks(self, phase: tuple[Taps, ...]) -> list[Chunks]:
        return [chunk_taps(t, n) for t, n in zip(phase, (1, *self.lattice(phase).taps), strict=True)]

    def pack(self, weights: Weights) -> list[Packed]:
        channels, lanes = self.lanes_used, self.problem.target.lanes
        starts = np.minimum(np.arange(0, channels, lanes), max(channels - lanes, 0))
        picks = np.minimum(starts[:, None] + np.arange(lanes), channels - 1)
        zeros, records = aligned_floats(np.zeros(channels)), []
        for phase in self.problem.phases:
            chunks = self.chunks(phase)
            rows = np.vstack(
                [weights.bias.ravel(), chunk_weights(weights.weight, chunks).reshape(-1, channels)]
            )
            packed = aligned_floats(rows[:, picks].swapaxes(0, 1))
            records.append(
                DepthwiseRecord.pack(**self.problem.record_fields(chunks, 0), weights=packed, zeros=zeros)
            )
        return records

    def vector_cycles(self) -> float:
        """For one tile of every phase, and one vector of channels."""
        cycles, sums = 0.0, prod(self.outputs)
        for phase in self.problem.phases:
            lattice = self.lattice(phase)
            taps, rows = prod(lattice.taps), min(lattice.inputs[0], self.outputs[0] * lattice.taps[0])
            loads = rows * min(lattice.inputs[1], self.outputs[1] * lattice.taps[1])
            chunk = max(sums * taps / rates.FMAS_PER_CYCLE, taps * rates.FMA_LATENCY, loads + taps / 2)
            cycles += prod(t.count for t in phase) / taps * (chunk + 0.25 * loads + 2) + 0.7 * sums + 4
            # Rows that the tile shares with the one above come from the second-level cache again.
            cycles += phase[1].count * self.outputs[1] * self.problem.target.vector_bytes / 100
        return cycles

    def tile_count(self, box: Box) -> float:
        """In each phase."""
        _, y, x = (axis[0] for axis in self.problem.axes)
        planes = box[N] * box[Z] / self.problem.out_steps[0]
        return planes * count_tiles(box[Y], y, self.outputs[0]) * count_tiles(box[X], x, self.outputs[1])

    def stage(self, source: Source, finish: Finish, records: Records) -> Stage:
        problem, target, channels = self.problem, self.problem.target, self.lanes_used
        if problem.columns > 1:
            repeated = pick_channels_stage(source, np.arange(channels) // problem.columns, target)
            source = replace(repeated, edges=source if isinstance(source, str) else source.edges)
        width, phases = min(channels, target.lanes), problem.phases
        kernels = [Depthwise(self.lattice(phase), width, finish.formula) for phase in phases]
        per_vector = self.vector_cycles() + len(phases) * prod(self.outputs) * finish.formula.operations / 2
        workspace = max(
            kernel.workspace(channels, prod(t.count for t in phase) // prod(kernel.lattice.taps))
            for kernel, phase in zip(kernels, phases, strict=True)
        )
        per_tile = len(phases) * (10 + workspace / kernels[0].lattice.segment_tiles / 50)

        def cycles(box: Box) -> float:
            rows = self.tile_count((*box[:X], 1, 1))
            tiles = self.tile_count(box) * (target.vectors(box[C]) * per_vector + per_tile)
            return tiles + len(phases) * (_CALL_CYCLES + 60 * rows)

        _, y, x = (axis[0] for axis in problem.axes)
        return Stage(
            f"depthwise, tile {self.outputs[0]}x{self.outputs[1]}",
            (Input(source, problem.reach(SAME)), *finish.operands),
            lambda: list(map(Call, kernels, records())),
            cycles,
            scalars=finish.scalars,
            workspace=lambda box, aligned: workspace,
            weight_bytes=problem.tap_count * FLOAT,
            unit=(
                1,
                1,
                *(n * t.spacing * t.out_step for n, t in zip(self.outputs, (y, x), strict=True)),
                width,
            ),
        )


def propose_depthwise(problem: Problem, size: Box) -> Iterator[DepthwiseMethod]:
    if problem.depth > 1 or (problem.groups == 1 and problem.columns > 1):
        return
    options = [
        method
        for whole_plane in (True, False)
        for rows in range(1, 5)
        for columns in (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14)
        if _fits_registers(method := DepthwiseMethod(problem, (rows, columns), whole_plane))
    ]
    # Phases differ little, so the first stands for all.
    first = replace(problem, axes=tuple((max(axis, key=lambda taps: taps.count),) for axis in problem.axes))
    yield min(options, key=lambda m: m.tile_count(size) * replace(m, problem=first).vector_cycles())


def _fits_registers(method: DepthwiseMethod) -> bool:
    lattice = method.lattice(tuple(max(axis, key=lambda taps: taps.count) for axis in method.problem.axes))
    sums, spare = prod(method.outputs), method.problem.target.isa.registers - 1
    if sums + prod(lattice.taps) <= spare:
        return True
    # Weight by weight, each input stays in a register until the last tap that reads it.
    return not method.whole_plane and (sums == 1 or sums * (1 + lattice.advance[1]) <= spare)
