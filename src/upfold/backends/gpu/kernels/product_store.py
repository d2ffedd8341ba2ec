"""The end of a matrix product: which output each sum belongs to, and what is added on its way there."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import reduce
from math import prod
from typing import NamedTuple

from upfold.backends.axes import SPATIAL, C, N
from upfold.backends.gpu.codegen.memory import Memory
from upfold.backends.gpu.codegen.values import (
    Condition,
    Term,
    Value,
    all_hold,
    as_value,
    is_finite,
    multiply_add,
    number,
    within,
)
from upfold.backends.gpu.executable import Tables
from upfold.backends.gpu.kernels.matrix import Matrix
from upfold.backends.gpu.kernels.microkernels import Tiling
from upfold.backends.gpu.kernels.sums import CompensatedSum
from upfold.backends.gpu.kernels.tensors import Finish, Position, Tensor, moved
from upfold.backends.gpu.kernels.windows import Shifts

BATCH = 4  # outputs whose loads and stores are in flight together


class Tile(NamedTuple):
    """One work-group's."""

    matrix: Matrix
    tiling: Tiling
    source: Tensor
    finish: Finish
    shift: Shifts
    packed: Tables
    places: Memory  # each row's picture and position
    group: Term
    first_column: Term


class Columns(NamedTuple):
    """A few neighbouring channels of one phase."""

    first: Term  # in the tile
    exist: Condition
    phases: list[Term]
    channel: Term  # in the group
    bias: list[Value]
    factors: list[Value] | None


class Output(NamedTuple):
    row: Term  # in the tile
    position: Position
    columns: Columns
    exists: Condition


class TileStore(ABC):
    """A work-item stores `lanes` neighbouring channels at a time."""

    def __init__(self, tile: Tile, lanes: int) -> None:
        self.matrix, self.tiling, self.source, self.finish, self.shift, self.packed = tile[:6]
        self.places, self.group, self.first_column = tile[6:]
        self._lanes = lanes

    def write(self) -> None:
        k = self.source.k
        self._finite = k.variable(Value("true", "bool"))
        self._write_sums()
        if self.matrix.spreads:
            with k.when(~self._finite), self._each_output() as (_, position, columns, exists), k.when(exists):
                self.finish.store(position, self._with_bias(self._sums_directly(position, columns), columns))

    @abstractmethod
    def _write_sums(self) -> None: ...

    @abstractmethod
    def _each_output(self) -> AbstractContextManager[Output]:
        """Loops over this work-item's."""

    def _store(self, outputs: Sequence[Output], biased: Callable[[Output], list[Value]]) -> None:
        k = self.source.k
        # All loads come first, since the compiler may not move one past a store.
        others = [self.finish.operands(each.position, self._lanes, each.exists) for each in outputs]
        for each, operands in zip(outputs, others, strict=True):
            values = biased(each)
            with k.when(each.exists):
                if self.matrix.spreads:
                    k.set(self._finite, self._finite & is_finite(reduce(Value.__add__, values)))
                self.finish.output.write(each.position, self.finish.compute(values, operands))

    def _hold_channels(self, columns: Columns, is_own: Condition = True) -> None:
        channel = self.group * self.matrix.channels + columns.channel
        self.finish.hold_channels(channel, self._lanes, all_hold(is_own, columns.exist))

    def _output(self, row: Term, columns: Columns, is_own: Condition = True) -> Output:
        k, matrix = self.source.k, self.matrix
        made = not matrix.halo or row < self.tiling.rows - matrix.halo
        place = k.let(self.places.load_indices(row))
        along = zip(SPATIAL, matrix.strides, columns.phases, self.shift.output, strict=True)
        spatial = [
            k.let(place.lane(axis) * stride + (phase - before)) for axis, stride, phase, before in along
        ]
        position = [place.lane(N), *spatial, self.group * matrix.channels + columns.channel]
        inside = self.finish.output.holds(position, (N, *SPATIAL))
        return Output(row, position, columns, k.check(all_hold(is_own, made, columns.exist, inside)))

    def _columns(self, index: Term) -> Columns:
        k, matrix = self.source.k, self.matrix
        column = k.let(self.first_column + index)
        parts = dict(zip(matrix.column_axes, k.split(column, matrix.column_extents), strict=True))
        offset = column + self.group * (len(matrix.blocks) * matrix.block_columns)

        def load(name: str) -> list[Value]:
            return Memory.bound(k, (self.packed, name), matrix.op.sum_dtype).load_run(offset, self._lanes)

        factors, bias = load("factors") if matrix.has_factors else None, load("bias")
        exist = matrix.columns % self.tiling.columns == 0 or column < matrix.columns
        return Columns(index, exist, [parts[axis] for axis in range(3)], parts[3], bias, factors)

    def _with_bias(
        self, sums: list[Value], columns: Columns, load: Callable[[Term, int], list[Value]] | None = None
    ) -> list[Value]:
        """Integer sums may need to `load` their row's total."""
        k, factors = self.source.k, columns.factors
        if not self.matrix.op.integer:
            scaled = zip(sums, factors or [number(1)] * len(sums), columns.bias, strict=True)
            return [k.let(multiply_add(a, b, c) if factors else a + c) for a, b, c in scaled]
        # Partial sums may wrap around, which only unsigned integers are allowed to.
        totals = [a.to("uint") + b.to("uint") for a, b in zip(sums, columns.bias, strict=True)]
        if factors and load:
            inputs = load(self.tiling.columns, 1)[0].to("uint")
            totals = [total + inputs * shift.to("uint") for total, shift in zip(totals, factors, strict=True)]
        return [k.let(total.bits_as("int")) for total in totals]

    def _sums_directly(self, position: Position, columns: Columns) -> list[Value]:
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
