"""Direct convolution, one phase and one group after another."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from upfold.algorithms.phases import Chunks, Taps, chunk_taps, chunk_weights
from upfold.backends.cpu import target as rates
from upfold.backends.cpu.codegen.builder import FLOAT
from upfold.backends.cpu.codegen.records import Packed
from upfold.backends.cpu.kernels.direct import Direct, DirectRecord
from upfold.backends.cpu.kernels.dot import DotTile
from upfold.backends.cpu.kernels.kernel import INTERLEAVED, C, X
from upfold.backends.cpu.lowering.basic import Finish, Source, shift_stage
from upfold.backends.cpu.lowering.problem import Method, Problem, Records, Weights
from upfold.backends.cpu.lowering.tiles import best_tile, tile_cycles
from upfold.backends.cpu.stage import SAME_BOX, Box, Call, Input, Stage, all_of, along, pixels

_CALL_CYCLES = 150


@dataclass(frozen=True)
class DirectMethod(Method):
    """With `pixels_in_row` above 1, the problem's columns are the channels of so many neighbouring pixels."""

    tile: DotTile
    watch: bool = False
    pixels_in_row: int = 1

    @property
    def name(self) -> str:
        return "direct"

    @property
    def mixes_pixels(self) -> bool:
        return self.pixels_in_row > 1

    def pack(self, weights: Weights) -> list[Packed]:
        problem, tile, records = self.problem, self.tile, []
        biases = np.zeros((problem.groups, tile.fold, problem.columns), np.float32)
        biases[:, 0] = weights.bias
        for phase in problem.phases:
            chunks = _chunks(problem, phase)
            taps = chunk_weights(weights.weight, chunks)
            matrices = np.moveaxis(taps, 4, 0).reshape(problem.groups, -1, problem.columns)
            packed = tile.pack(np.concatenate([biases, matrices], axis=1))
            all_fit = packed[0].nbytes <= rates.L1_BYTES * 3 // 4
            records += [
                DirectRecord.pack(
                    **problem.record_fields(chunks, group),
                    weights=packed[group],
                    panel_bytes=packed[group, 0].nbytes,
                    channels=problem.columns // self.pixels_in_row,
                    depth=taps.shape[3] * problem.depth,
                    batch=tile.rows * (2 if all_fit and packed.shape[1] > 1 else 1 << 40),
                )
                for group in range(problem.groups)
            ]
        return records

    def stage(self, source: Source, finish: Finish, records: Records) -> Stage:
        problem, tile, target = self.problem, self.tile, self.problem.target
        kernel = Direct(tile, finish.formula, self.watch)
        if _is_staged(problem):
            source = replace(shift_stage(Input(source, SAME_BOX), INTERLEAVED, target), description="pad")
        phases, taps, stride = len(problem.phases), problem.tap_count, prod(problem.out_steps)
        per_tile = tile_cycles(tile, taps * problem.depth // phases, target)
        per_tile += tile.rows * target.vectors(tile.columns) * finish.formula.operations / 2
        per_tile += 2 * taps / phases / _run_taps(problem, problem.phases[0][2])
        channels = problem.columns // self.pixels_in_row
        per_channel = -(-problem.columns // tile.columns) * per_tile / channels

        def cycles(box: Box) -> float:
            # Boxes differ a little in size, so on average half of the last tile is wasted.
            tiles = pixels(box) / (stride * tile.rows) + 0.5
            lists = (
                _CALL_CYCLES
                + tiles * tile.rows * 0.5
                + pixels(box) / box[X] * 12 / prod(problem.out_steps[:2])
            )
            return phases * (tiles * per_channel * box[C] + lists * -(-box[C] // channels))

        whole = problem.groups > 1 or self.mixes_pixels
        return Stage(
            f"direct{_phase_note(phases, self.pixels_in_row)}, tile {tile}",
            (Input(source, problem.reach(all_of(problem.groups * problem.depth))), *finish.operands),
            lambda: [Call(kernel, record) for record in records()],
            cycles,
            scalars=finish.scalars,
            workspace=lambda box, aligned: kernel.workspace(pixels(box), taps),
            weight_bytes=taps * problem.depth * self.pixels_in_row * FLOAT,
            unit=(1, *problem.out_steps, channels if whole else tile.columns),
            multiple=along(X, self.pixels_in_row),
        )


def propose_direct(problem: Problem, size: Box) -> Iterator[DirectMethod]:
    run = np.gcd.reduce([_run_taps(problem, taps) for taps in problem.axes[2]]) * problem.depth
    runs = max(problem.tap_count * problem.depth // len(problem.phases) // run, 1)
    rows = -(-pixels(size) // prod(problem.out_steps))
    yield DirectMethod(
        problem, best_tile(int(run), int(runs), problem.columns, min(rows, 64), problem.target)
    )


def _is_staged(problem: Problem) -> bool:
    """Whether the input is first copied: to pad it, or to make short runs of channels into long ones."""
    return problem.bordered or (problem.depth < problem.target.lanes and problem.axes[2][0].count > 1)


def _run_taps(problem: Problem, taps: Taps) -> int:
    """How many taps along X read one contiguous run of the input."""
    return max(taps.count, 1) if _is_staged(problem) and problem.groups == 1 and taps.gap == 1 else 1


def _chunks(problem: Problem, phase: tuple[Taps, ...]) -> list[Chunks]:
    lengths = (1, 1, _run_taps(problem, phase[2]))
    return [chunk_taps(taps, length) for taps, length in zip(phase, lengths, strict=True)]


def _phase_note(phases: int, pixels_in_row: int) -> str:
    return f" on {phases * pixels_in_row} phases" if phases * pixels_in_row > 1 else ""
