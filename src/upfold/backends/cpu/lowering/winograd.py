"""Winograd convolution on each phase, in two dimensions or, as Cook-Toom, in one."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product
from math import gcd, lcm, prod, sqrt
from typing import NamedTuple

import numpy as np

from upfold.algorithms.cook_toom import MAX_POINTS
from upfold.algorithms.phases import Chunks, Taps, chunk_taps, chunk_weights
from upfold.backends.cpu.codegen.builder import CACHE_LINE, FLOAT, WORD
from upfold.backends.cpu.codegen.records import Packed, aligned_copy, aligned_empty
from upfold.backends.cpu.kernels.dot import DotTile
from upfold.backends.cpu.kernels.kernel import C, N, X, Y, Z
from upfold.backends.cpu.kernels.lattice import Lattice
from upfold.backends.cpu.kernels.linear_maps import operation_count
from upfold.backends.cpu.kernels.winograd import (
    Collect,
    Products,
    Spread,
    WinogradRecord,
    doublings,
    transforms,
    workspace_bytes,
)
from upfold.backends.cpu.lowering.basic import Finish, Source
from upfold.backends.cpu.lowering.problem import Method, Problem, Records, Weights, count_tiles, phase_note
from upfold.backends.cpu.lowering.tiles import MANY_ROWS, best_tile, tile_cycles
from upfold.backends.cpu.stage import Box, Call, Input, Stage, all_of
from upfold.ops.base import Array

# A sum of n float32 products errs by about this much times sqrt(n + _TRANSFORM_TERMS), in relative norm.
_ROUNDING = 1.9e-8
_TRANSFORM_TERMS = 30
# Half of what upfold promises.
_MOST_ERROR = 5e-6
_MOST_POINTS_IN_PLANE = 64
# With the points 0, 1, -1 and infinity, transformed 8-bit values fit int16, and nothing needs a division.
_MOST_INTEGER_POINTS = 4
_MOST_OUTPUTS = 8
_MOST_OPERANDS = 8
_MOST_WEIGHT_BYTES = 1 << 28
_SLICE = 2048
_CALL_CYCLES = 500
_TILE_CYCLES = 30  # for `Products` to find the rows of a register tile


class _Pass(NamedTuple):
    """One phase."""

    taps: tuple[Taps, ...]
    chunks: list[Chunks]
    lattice: Lattice
    chunk_count: int
    points: int


@dataclass(frozen=True)
class WinogradMethod(Method):
    outputs: tuple[int, int]  # of a tile, along Y and X
    lengths: tuple[int, int]  # the most taps in a chunk

    @property
    def name(self) -> str:
        return "winograd" if min(self.outputs) > 1 else "cook-toom"

    @property
    def exact(self) -> bool:
        return False

    @cached_property
    def passes(self) -> list[_Pass]:
        passes = []
        for phase in self.problem.phases:
            y, x = (_split(*along) for along in zip(phase[1:], self.outputs, self.lengths, strict=True))
            advance = (y.chunks.taps.advance, x.chunks.taps.advance)
            lattice = Lattice((y.outputs, x.outputs), (y.length, x.length), advance, anchored=True)
            chunks = [chunk_taps(phase[0], 1), y.chunks, x.chunks]
            passes.append(
                _Pass(phase, chunks, lattice, prod(len(c.starts) for c in chunks), prod(lattice.inputs))
            )
        return passes

    @cached_property
    def tile(self) -> DotTile:
        problem = self.problem
        return best_tile(
            gcd(*map(self._words, self.passes)),
            1,
            problem.columns,
            MANY_ROWS,
            problem.numbers.widened,
            problem.target,
        )

    @property
    def weight_bytes(self) -> int:
        """For each output channel."""
        return sum(p.points * self._words(p) for p in self.passes) * FLOAT

    def is_accurate(self) -> bool:
        numbers = self.problem.numbers
        if numbers.integer:
            return max(doublings(p.lattice) for p in self.passes) <= numbers.spare_bits
        return (
            numbers.sensitivity
            * max(
                _ROUNDING
                * sqrt(p.chunk_count * self.problem.depth + _TRANSFORM_TERMS)
                * prod(transform.amplification for transform in transforms(p.lattice))
                for p in self.passes
            )
            <= _MOST_ERROR
        )

    def pack(self, weights: Weights) -> list[Packed]:
        problem, arithmetic, records = self.problem, self.tile.arithmetic, []
        bias, zeros = (
            aligned_copy(weights.bias, arithmetic.sum_dtype),
            problem.padding_pixel(problem.groups * problem.depth),
        )
        for one in self.passes:
            down, across = transforms(one.lattice)
            taps = chunk_weights(weights.weight, one.chunks).reshape(
                one.chunk_count, -1, *weights.weight.shape[:3]
            )
            by_tap = np.moveaxis(taps, 0, 2).reshape(*one.lattice.taps, problem.groups, -1, problem.columns)
            if arithmetic.integer:
                doubled = np.kron(down.kernel, across.kernel) * 2 ** doublings(one.lattice)
                points = np.einsum(
                    "pt,t...->p...", doubled.astype(np.int16), by_tap.reshape(-1, *by_tap.shape[2:])
                )
                packed = self.tile.pack(arithmetic.as_words(points))
            else:
                packed = _transform_weights(down.kernel, across.kernel, self.tile.pack(by_tap))
            records += [
                WinogradRecord.pack(
                    **problem.record_fields(one.chunks, group),
                    weights=packed[0, group],
                    panel_bytes=packed[0, 0, 0].nbytes,
                    point_bytes=packed[0].nbytes,
                    bias=bias,
                    zeros=zeros,
                    zero_point=int(problem.numbers.zero),
                    channels=problem.depth,
                    depth=self._words(one),
                    points=one.points,
                    table_bytes=self._table_bytes(one),
                )
                for group in range(problem.groups)
            ]
        return records

    def stage(self, source: Source, finish: Finish, records: Records) -> Stage:
        problem, tile, target = self.problem, self.tile, self.problem.target
        passes, lanes = self.passes, target.lanes

        def calls() -> list[Call]:
            return [
                Call(kernel, record)
                for one, record in zip(
                    (p for p in passes for _ in range(problem.groups)), records(), strict=True
                )
                for kernel in (
                    Spread(one.lattice, min(problem.depth, lanes), tile.arithmetic),
                    Products(tile),
                    Collect(one.lattice, min(problem.columns, lanes), finish.formula, tile.arithmetic),
                )
            ]

        # Phases of one shape cost the same.
        kinds: dict[tuple[Lattice, int], list[_Pass]] = {}
        for one in passes:
            kinds.setdefault((one.lattice, one.chunk_count), []).append(one)
        priced = [(same[0], len(same), *self._tile_cycles(same[0], finish)) for same in kinds.values()]
        tables = max(map(self._table_bytes, passes))

        def cycles(box: Box) -> float:
            total, groups = 0.0, -(-box[C] // problem.columns)
            for one, count, spread, products, collect in priced:
                tiles = self._tile_count(one, box, aligned=True)
                # A last, lower register tile is less efficient, and even a few rows wait for all weights.
                rows = max(tiles + (tiles % tile.rows > 0) * 1.5, 0.8 * tile.rows)
                total += count * (
                    groups * (_CALL_CYCLES + tiles * spread) + box[C] * (rows * products + tiles * collect)
                )
            return total

        def workspace(box: Box, aligned: bool) -> int:
            columns = min(box[C], problem.columns)
            return max(
                workspace_bytes(
                    tables,
                    self._tile_count(one, box, aligned),
                    one.points,
                    self._words(one),
                    columns,
                )
                for one, *_ in priced
            )

        first = [axis[0] for axis in problem.axes[1:]]
        lengths = [
            n * t.advance if m > 1 else 1 for m, n, t in zip(self.outputs, self.lengths, first, strict=True)
        ]
        reach = problem.reach(all_of(problem.groups * problem.depth), (1, *self.outputs), (1, *lengths))
        shapes = (f"F({m},{r})" for m, r in zip(self.outputs, self.lengths, strict=True) if m > 1)
        return Stage(
            f"{self.name} {'x'.join(shapes)}{phase_note(len(passes))}, tile {tile}",
            (Input(source, reach), *finish.operands),
            calls,
            cycles,
            scalars=finish.scalars,
            dtype=finish.dtype,
            workspace=workspace,
            weight_bytes=self.weight_bytes,
            unit=(
                1,
                *(r.divisor for r in reach[Z:C]),
                problem.columns if problem.groups > 1 else lcm(tile.columns, lanes),
            ),
        )

    def _words(self, one: _Pass) -> int:
        return self.problem.numbers.widened.words(one.chunk_count * self.problem.depth)

    def _table_bytes(self, one: _Pass) -> int:
        dump = self.problem.groups * self.problem.columns * WORD
        return (
            -(-(one.lattice.table_bytes(one.chunk_count, _MOST_OPERANDS) + dump) // CACHE_LINE) * CACHE_LINE
        )

    def _tile_count(self, one: _Pass, box: Box, aligned: bool) -> int:
        """A box that is not aligned may touch one more block of tiles along each axis."""
        count = box[N] * -(-box[Z] // one.taps[0].out_step)
        for axis, chunks, outputs in zip((Y, X), one.chunks[1:], one.lattice.outputs, strict=True):
            count *= count_tiles(box[axis], chunks.taps, outputs) + (0 if aligned else chunks.taps.spacing)
        return count

    def _tile_cycles(self, one: _Pass, finish: Finish) -> tuple[float, float, float]:
        """To spread one tile; and, for each output channel, to multiply and to collect it."""
        problem, target, lattice = self.problem, self.problem.target, one.lattice
        spread_operations, collect_operations = _transform_operations(lattice)
        spills = 2 * max(one.points - target.isa.registers, 0)
        spread = target.vectors(problem.depth) * (spread_operations / 2.5 + 2.1 * one.points + spills / 2 + 4)
        products = (
            one.points * (_TILE_CYCLES + tile_cycles(self.tile, self._words(one), target)) / self.tile.rows
        )
        outputs = prod(lattice.outputs)
        collect = (
            collect_operations / 2.5 + 1.5 * one.points + outputs * (2 + finish.formula.operations / 2) + 4
        )
        # Where pixels are not whole vectors apart, most accesses straddle two cache lines.
        spread *= 1.4 if problem.numbers.integer else 1
        spread *= 1.25 if problem.depth % target.lanes else 1
        collect *= 1.25 if problem.columns % target.lanes else 1
        return (
            one.chunk_count * (spread + 8) + 15,
            products * -(-problem.columns // self.tile.columns) / problem.columns,
            collect * target.vectors(problem.columns) / problem.columns,
        )


def _transform_weights(down: Array, across: Array, taps: Array) -> Array:
    """(y, x, ...) as (point, ...), worked out in float64 a slice at a time to need little memory."""
    flat = taps.reshape(*taps.shape[:2], -1)
    points = aligned_empty(len(down) * len(across) * flat.shape[2], np.float32).reshape(
        len(down), len(across), -1
    )
    # Weights that overflow here make sums that are not finite, and those are redone directly.
    with np.errstate(over="ignore"):
        for start in range(0, flat.shape[2], _SLICE):
            # Slices this short also keep NumPy's BLAS from waking its threads, which would spin beside ours.
            rows = across @ flat[:, :, start : start + _SLICE].astype(np.float64)
            points[:, :, start : start + _SLICE] = (down @ rows.swapaxes(0, 1)).swapaxes(0, 1)
    return points.reshape(-1, *taps.shape[2:])


class _Split(NamedTuple):
    outputs: int
    length: int
    chunks: Chunks


@cache
def _split(taps: Taps, outputs: int, longest: int) -> _Split:
    """One phase along one axis. Single taps have nothing to gain from a larger tile."""
    length = min(longest, -(-taps.count // taps.advance))
    if length == 1:
        return _Split(1, 1, chunk_taps(taps, 1))
    return _Split(outputs, length, chunk_taps(taps, length, taps.advance))


@cache
def _transform_operations(lattice: Lattice) -> tuple[int, int]:
    down, across = transforms(lattice)
    (rows, columns), (_, out_columns) = lattice.inputs, lattice.outputs
    spread = columns * operation_count(down.data) + rows * operation_count(across.data)
    return spread, rows * operation_count(across.inverse) + out_columns * operation_count(down.inverse)


def _axis_options(phases: tuple[Taps, ...], size: int, most_points: int) -> list[tuple[int, int, float]]:
    """(outputs, taps in a chunk, products as a share of the direct method's), for each worthwhile tile."""
    direct = sum(taps.count for taps in phases) * size / phases[0].out_step
    longest = max(-(-taps.count // taps.advance) for taps in phases)
    options = [(1, 1, 1.0)]
    for outputs in range(2, _MOST_OUTPUTS + 1):
        best: dict[float, int] = {}
        for length in range(2, min(longest, most_points + 1 - outputs) + 1):
            splits = [_split(taps, outputs, length) for taps in phases]
            products = sum(
                len(s.chunks.starts)
                * (s.outputs + s.length - 1)
                * count_tiles(size, s.chunks.taps, s.outputs)
                for s in splits
            )
            best.setdefault(products / direct, length)
        options += [(outputs, best[share], share) for share in sorted(best)[:2] if share < 0.9]
    return options


def propose_winograd(problem: Problem, size: Box) -> Iterator[WinogradMethod]:
    if problem.depth < 4 or any(taps.count == 0 for axis in problem.axes for taps in axis):
        return
    most_points = _MOST_INTEGER_POINTS if problem.numbers.integer else MAX_POINTS
    options = product(*(_axis_options(problem.axes[axis - 1], size[axis], most_points) for axis in (Y, X)))
    # For each size of tile, the one with the fewest products; larger ones only if they need fewer still.
    ranked = sorted(
        (round(((y[0] + y[1] - 1) * (x[0] + x[1] - 1)) ** 0.5 * 2), y[2] * x[2], y[0], y, x)
        for y, x in options
    )
    least = 0.9
    for _, share, _, y, x in ranked:
        method = WinogradMethod(problem, (y[0], x[0]), (y[1], x[1]))
        if (
            share < least
            and (y[0] + y[1] - 1) * (x[0] + x[1] - 1) <= _MOST_POINTS_IN_PLANE
            and method.is_accurate()
            and method.weight_bytes * problem.groups * problem.columns <= _MOST_WEIGHT_BYTES
        ):
            least = share
            yield method
