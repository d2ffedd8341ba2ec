"""The end of a matrix product: from sums in registers, through local memory, to the output."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import reduce
from math import gcd, prod
from typing import NamedTuple

from upfold.backends.axes import SPATIAL, C, N
from upfold.backends.gpu.codegen.memory import ACCESS_BYTES, Memory
from upfold.backends.gpu.codegen.values import (
    Condition,
    Term,
    Value,
    all_hold,
    as_value,
    at_most,
    is_finite,
    multiply_add,
    number,
    within,
)
from upfold.backends.gpu.executable import Tables
from upfold.backends.gpu.kernels.matrix import Matrix
from upfold.backends.gpu.kernels.microkernels import Microkernel, Tiling
from upfold.backends.gpu.kernels.sums import CompensatedSum
from upfold.backends.gpu.kernels.tensors import Finish, Position, Tensor, moved
from upfold.backends.gpu.kernels.windows import Shifts

_MOST_LANES = 8  # 16 bytes of float16; more bytes at once would only take registers
_UNROLL = 4  # stores in flight, without repeating the epilogue's code for each output


class _Columns(NamedTuple):
    """A few neighbouring channels of one phase."""

    first: Term  # in the tile
    exist: Condition
    phases: list[Term]
    channel: Term  # in the group
    bias: list[Value]
    factors: list[Value] | None


# Takes a row of those in local memory, where its columns go, and whether there is such a place.
_Visitor = Callable[[Term, Position, _Columns, Condition], None]


class TileStore:
    """Neighbouring work-items take what lies together in the output. A tile must have one for each column.

    `places` has each row's picture and position. `room` is how many words of local memory it may use.
    """

    def __init__(
        self,
        matrix: Matrix,
        tiling: Tiling,
        ends: tuple[Tensor, Finish, Shifts, Tables],
        places: Memory,
        tile: tuple[Term, Term],
        thread: Value,
        room: int,
    ) -> None:
        self.matrix, self.tiling, self.places = matrix, tiling, places
        (self.source, self.finish, self.shift, self.packed), (self.group, self.first_column) = ends, tile
        k, threads, slab = places.k, tiling.threads(matrix), tiling.slab_rows(matrix)
        # As many slabs leave the registers at a time as there is room for.
        heights = range(tiling.rows, 0, -slab)
        self._rows = next(n for n in heights if tiling.rows % n == 0 and n * tiling.sum_pitch(matrix) <= room)
        most = min(ACCESS_BYTES // self.finish.output.memory.item, _MOST_LANES)
        self._lanes = 1 if matrix.planar else gcd(matrix.channels, tiling.columns, most)
        inner = min(tiling.columns, matrix.columns) // self._lanes
        inner = gcd(matrix.strides[2], inner, threads) if matrix.planar else inner
        self._row_step = min(threads // inner, self._rows)
        outer = threads // (inner * self._row_step) if matrix.planar else 1
        turn, self._row, column = k.split(thread, [max(outer, 2), self._row_step, inner])
        self._busy = outer * self._row_step * inner == threads or turn < outer
        self._column, self._column_step = k.let(column + turn * inner * matrix.planar), outer * inner
        # Loaded before the sums are there, so that nothing waits for them.
        self._own = None if matrix.planar else self._columns(self._column * self._lanes)

    def write(self, microkernel: Microkernel, memory: Memory) -> None:
        k, matrix, tiling = memory.k, self.matrix, self.tiling
        sums, pitch = replace(memory, dtype=matrix.op.sum_dtype), tiling.sum_pitch(matrix)
        finite = k.variable(Value("true", "bool"))

        def store(row: Term, position: Position, columns: _Columns, exists: Condition) -> None:
            start = sums.at(row * pitch)
            values = self._with_bias(start, start.load_run(columns.first, self._lanes), columns)
            with k.when(exists):
                if matrix.spreads:
                    k.set(finite, finite & is_finite(reduce(Value.__add__, values)))
                self.finish.store(position, values)

        def redo(row: Term, position: Position, columns: _Columns, exists: Condition) -> None:
            with k.when(exists):
                self.finish.store(
                    position, self._with_bias(sums, self._sums_directly(position, columns), columns)
                )

        for first in range(0, tiling.rows, self._rows):
            if first:
                k.barrier()
            for row in range(0, self._rows, tiling.slab_rows(matrix)):
                microkernel.write_slab((first + row) // tiling.slab_rows(matrix), sums.at(row * pitch))
            k.barrier()
            self._each_output(first, store, _UNROLL)
        if matrix.spreads:
            with k.when(~finite), k.loop(0, tiling.rows, self._rows) as first_row:
                self._each_output(first_row, redo, 1)

    def _each_output(self, first_row: Term, visit: _Visitor, unroll: int) -> None:
        k, matrix, tiling = self.source.k, self.matrix, self.tiling
        with (
            k.when(self._busy),
            k.loop(0, self._rows, self._row_step, 1 if matrix.planar else unroll) as step,
        ):
            wanted = k.let(self._row + step)
            row = k.let(at_most(wanted, self._rows - 1)) if self._rows % self._row_step else wanted
            made = wanted < at_most(tiling.rows - matrix.halo - first_row, self._rows)
            place = k.let(self.places.load_indices(first_row + row))
            with ExitStack() as loop:
                columns = self._own
                if columns is None:
                    last = min(tiling.columns, matrix.columns)
                    columns = self._columns(
                        loop.enter_context(k.loop(self._column, last, self._column_step, unroll))
                    )
                along = zip(SPATIAL, matrix.strides, columns.phases, self.shift.output, strict=True)
                spatial = [
                    k.let(place.lane(axis) * stride + (phase - before))
                    for axis, stride, phase, before in along
                ]
                position = [place.lane(N), *spatial, self.group * matrix.channels + columns.channel]
                inside = self.finish.output.holds(position, (N, *SPATIAL))
                visit(row, position, columns, all_hold(made, columns.exist, inside))

    def _columns(self, index: Term) -> _Columns:
        k, matrix = self.source.k, self.matrix
        column = k.let(self.first_column + index)
        parts = dict(zip(matrix.column_axes, k.split(column, matrix.column_extents), strict=True))
        offset = column + self.group * (len(matrix.blocks) * matrix.block_columns)

        def load(name: str) -> list[Value]:
            return Memory.bound(k, (self.packed, name), matrix.op.sum_dtype).load_run(offset, self._lanes)

        factors, bias = load("factors") if matrix.has_factors else None, load("bias")
        exist = matrix.columns % self.tiling.columns == 0 or column < matrix.columns
        return _Columns(index, exist, [parts[axis] for axis in range(3)], parts[3], bias, factors)

    def _with_bias(self, row: Memory, sums: list[Value], columns: _Columns) -> list[Value]:
        factors = columns.factors
        if not self.matrix.op.integer:
            scaled = zip(sums, factors or [number(1)] * len(sums), columns.bias, strict=True)
            return [row.k.let(multiply_add(a, b, c) if factors else a + c) for a, b, c in scaled]
        # Partial sums may wrap around, which only unsigned integers are allowed to.
        totals = [a.to("uint") + b.to("uint") for a, b in zip(sums, columns.bias, strict=True)]
        if factors:
            inputs = row.load(self.tiling.columns)[0].to("uint")
            totals = [total + inputs * shift.to("uint") for total, shift in zip(totals, factors, strict=True)]
        return [row.k.let(total.bits_as("int")) for total in totals]

    def _sums_directly(self, position: Position, columns: _Columns) -> list[Value]:
        """Sums by the definition, for where the product may have spread a value that is not finite."""
        k, matrix, source = self.source.k, self.matrix, self.source
        sums = [CompensatedSum(k, k.variable(number(0))) for _ in columns.bias]
        with ExitStack() as loops:
            offset, origin = position[C], list(position)
            for axis, window, *before in zip(SPATIAL, matrix.op.three_windows, *self.shift, strict=True):
                tap = loops.enter_context(k.loop(0, window.kernel))
                lands: Condition = True
                if matrix.op.transposed:
                    spread = k.let(position[axis] + before[1] - tap * window.dilation)
                    origin[axis] = k.let(spread // window.stride)
                    lands = all_hold(~(spread < 0), as_value(spread % window.stride).equals(0))
                else:
                    origin[axis] = k.let(position[axis] * window.stride + tap * window.dilation - before[0])
                loops.enter_context(k.when(all_hold(lands, within(origin[axis], source.extent[axis]))))
                offset = offset * window.kernel + tap
            weights = Memory.bound(k, (self.packed, "plain"), "float32").at(offset * matrix.depth)
            with k.loop(as_value(0), matrix.depth) as c:
                # Nothing changes a NaN, so a picture full of them costs little.
                with k.when(all_hold(*(~each.total.equals(each.total) for each in sums))):
                    k.statement("break")
                (value,) = source.read(moved(origin, {C: self.group * matrix.depth + c}))
                for lane, each in enumerate(sums):
                    (weight,) = weights.load(c + lane * prod(matrix.op.kernel) * matrix.depth)
                    each.add(as_value(value * weight))
        return [each.result() for each in sums]
