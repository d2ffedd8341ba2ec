"""The end of a matrix product: from sums in registers, through local memory, to the output."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import reduce
from math import gcd
from typing import NamedTuple

from upfold.backends.axes import SPATIAL, C, N
from upfold.backends.opencl.codegen.memory import ACCESS_BYTES, Memory
from upfold.backends.opencl.codegen.values import (
    Condition,
    Term,
    Value,
    all_hold,
    as_value,
    at_most,
    call,
    multiply_add,
    number,
    within,
)
from upfold.backends.opencl.kernels.engines import Engine, Tiling
from upfold.backends.opencl.kernels.matrix import Matrix
from upfold.backends.opencl.kernels.tensors import Finish, Position, Tensor, moved
from upfold.backends.opencl.kernels.windows import Shifts, three_windows

_MOST_LANES = 8
_UNROLL = 4


class _Columns(NamedTuple):
    """A few neighbouring channels of one phase."""

    first: Term  # in the tile
    phases: list[Term]
    channel: Term  # in the group
    bias: list[Value]
    factors: list[Value] | None


# Takes a row of those in local memory, and where its columns go.
_Visitor = Callable[[Term, Position, _Columns], None]


@dataclass(frozen=True)
class TileStore:
    matrix: Matrix
    tiling: Tiling
    source: Tensor
    finish: Finish
    shift: Shifts
    places: Memory  # each row's picture and position
    group: Term
    first_column: Term

    def write(self, engine: Engine, memory: Memory, room: int, thread: Value) -> None:
        """Takes as many slabs at a time as fit into `room` words."""
        k, matrix, tiling = memory.k, self.matrix, self.tiling
        sums = replace(memory, dtype="int32" if matrix.op.integer else "float32")
        slab_words = tiling.slab_rows(matrix) * tiling.sum_pitch(matrix)
        slabs = tiling.rows // tiling.slab_rows(matrix)
        together = next(n for n in range(slabs, 0, -1) if slabs % n == 0 and n * slab_words <= room)
        rows = together * tiling.slab_rows(matrix)
        # Zero times any sum that is not finite is NaN.
        poison = k.variable(number(0))

        def store(row: Term, position: Position, columns: _Columns) -> None:
            start = sums.at(row * tiling.sum_pitch(matrix))
            values = start.load_run(columns.first, len(columns.bias))
            if matrix.spreads:
                k.set(poison, multiply_add(reduce(Value.__add__, values), number(0), poison))
            self.finish.store(position, self._with_bias(start, values, columns))

        def redo(row: Term, position: Position, columns: _Columns) -> None:
            values = self._sums_directly(position, columns)
            self.finish.store(position, self._with_bias(sums, values, columns))

        for first in range(0, slabs, together):
            if first:
                k.barrier()
            for slab in range(together):
                engine.write_slab(first + slab, sums.at(slab * slab_words))
            k.barrier()
            self._each_output(first * tiling.slab_rows(matrix), rows, thread, store, _UNROLL)
        if matrix.spreads:
            with k.when(call("isnan", "bool", poison)), k.loop(0, tiling.rows, rows) as first_row:
                self._each_output(first_row, rows, thread, redo, 1)

    def _each_output(self, first_row: Term, rows: int, thread: Value, visit: _Visitor, unroll: int) -> None:
        """Neighbouring work-items take what lies together in the output."""
        k, matrix, tiling, threads = self.source.k, self.matrix, self.tiling, self.tiling.threads(self.matrix)
        most = min(ACCESS_BYTES // self.finish.output.memory.item, _MOST_LANES)
        lanes = 1 if matrix.planar else gcd(matrix.channels, tiling.columns, most)
        inner = gcd(matrix.strides[2], tiling.columns, threads) if matrix.planar else tiling.columns // lanes
        inner = min(inner, threads, matrix.columns // lanes)
        row_threads = min(threads // inner, rows)
        outer = threads // (inner * row_threads) if matrix.planar else 1
        turn, row, column = k.split(thread, [max(outer, 2), row_threads, inner])
        row_range = (row, k.keep(at_most(tiling.rows - matrix.halo - first_row, rows)), row_threads)
        last_column = k.keep(at_most(matrix.columns - self.first_column, tiling.columns))
        column_range = ((turn * inner + column) * lanes, last_column, outer * inner * lanes)

        def visit_inside(row: Term, place: Value, columns: _Columns) -> None:
            along = zip(SPATIAL, matrix.strides, columns.phases, self.shift.output, strict=True)
            spatial = [
                k.let(place.lane(axis) * stride + (phase - before)) for axis, stride, phase, before in along
            ]
            position = [place.lane(N), *spatial, self.group * matrix.channels + columns.channel]
            with k.when(self.finish.output.holds(position, (N, *SPATIAL))):
                visit(row, position, columns)

        with k.when(turn < outer):
            if matrix.planar:
                with k.loop(*row_range) as r:
                    place = k.let(self.places.load_indices(first_row + r))
                    with k.loop(*column_range, unroll) as c:
                        visit_inside(r, place, self._columns(c, lanes))
            else:
                with k.loop(*column_range) as c:
                    columns = self._columns(c, lanes)
                    with k.loop(*row_range, unroll) as r:
                        visit_inside(r, k.let(self.places.load_indices(first_row + r)), columns)

    def _columns(self, index: Term, lanes: int) -> _Columns:
        k, matrix, packed = self.source.k, self.matrix, self.matrix.packed
        column = k.let(self.first_column + index)
        parts = dict(zip(matrix.column_axes, k.split(column, matrix.column_extents), strict=True))
        offset = column + self.group * packed.bias.shape[1]
        factors = (
            None if packed.factors is None else Memory.constant(k, packed.factors).load_run(offset, lanes)
        )
        bias = Memory.constant(k, packed.bias).load_run(offset, lanes)
        return _Columns(index, [parts[axis] for axis in range(3)], parts[3], bias, factors)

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
        totals = [k.variable(number(0)) for _ in columns.bias]
        with ExitStack() as loops:
            offset, origin = position[C], list(position)
            for axis, window, *before in zip(SPATIAL, three_windows(matrix.op), *self.shift, strict=True):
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
            weights = Memory.constant(k, matrix.weight).at(offset * matrix.depth)
            with k.loop(as_value(0), matrix.depth) as c:
                # Nothing changes a NaN, so a picture full of them costs little.
                with k.when(all_hold(*(~total.equals(total) for total in totals))):
                    k.statement("break")
                (value,) = source.read(moved(origin, {C: self.group * matrix.depth + c}))
                for lane, total in enumerate(totals):
                    (weight,) = weights.load(c + lane * matrix.weight[0, 0].size)
                    k.set(total, multiply_add(value, weight, total))
        return totals
