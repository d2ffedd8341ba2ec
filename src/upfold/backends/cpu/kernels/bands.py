"""Resamples one axis through bands of weights, as cubic and antialiased resizes do."""

from dataclasses import dataclass
from operator import add

from upfold.backends.axes import C, Order, X, Y
from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.kernels.kernel import Arguments, Kernel, sweep
from upfold.backends.cpu.kernels.resample import Table
from upfold.backends.cpu.kernels.shuffles import add_neighbours
from upfold.backends.cpu.llvm.emitter import FLOAT, Count
from upfold.backends.cpu.llvm.values import Int


@dataclass(frozen=True)
class ApplyBands(Kernel):
    """After the source come a table of each band's ends, and the weights: bands along X, taps along C."""

    order: Order
    axis: int

    def emit(self, k: Builder, arguments: Arguments) -> None:
        table = arguments.inputs[1]
        emit = self._emit_within_runs if self.axis == self.order[-1] else self._emit_between_runs
        emit(k, arguments, Table(k, table.base, table.stride[Y]))

    def _emit_between_runs(self, k: Builder, arguments: Arguments, ends: Table) -> None:
        output, (source, _, weights), (*outer, second, inner) = arguments.output, arguments.inputs, self.order
        rows, width, source_step = k.integer(1), output.length(inner), source.stride[self.axis]
        if self.axis != second:
            joined = output.is_dense(self.order, width) & source.is_dense(self.order, width)
            rows = k.select(joined, output.length(second), rows)
        with output.positions(outer) as position, k.repeat(output.lo[second], output.hi[second], rows) as row:
            position |= {second: row, inner: output.lo[inner]}
            first, last = (ends.read(end, position[self.axis]) for end in (Table.FIRST, Table.SECOND))
            origin, target = source.address_at(position | {self.axis: first}), output.address_at(position)
            band = weights.address_at({X: position[self.axis]})

            def blend(at: Int, lanes: Count) -> None:
                state = [k.constant(0), origin + at * source.item]
                with k.repeat(0, last + 1 - first, 1, state) as tap:
                    total = state[0].plus_product(
                        source.load(state[1], lanes), k.broadcast(band + tap * FLOAT)
                    )
                    state[:] = total, state[1] + source_step
                output.store(target + at * output.item, state[0], lanes)

            sweep(output, target, width * rows, blend)

    def _emit_within_runs(self, k: Builder, arguments: Arguments, ends: Table) -> None:
        """The lanes hold one output's taps. A vector of such sums is then added across, all at once."""
        output, (source, _, weights), (*outer, inner) = arguments.output, arguments.inputs, self.order
        band_bytes, stop = weights.stride[X], output.hi[inner]
        with output.positions(outer) as position, k.repeat(output.lo[inner], stop, k.lanes) as start:
            origin, sums = source.address_at(position), [k.constant(0)] * k.lanes
            with k.repeat(0, weights.hi[C], k.lanes, sums) as tap:
                for lane in range(k.lanes):
                    index = (start + lane).at_most(stop - 1)
                    first = ends.read(Table.FIRST, index) + tap
                    count = ends.read(Table.SECOND, index) + 1 - first
                    band = k.load(weights.base + (index * band_bytes + tap * FLOAT), count)
                    sums[lane] = sums[lane].plus_product(
                        source.load(origin + first * source.item, count), band
                    )
                    k.keep_order(sums[lane])
            while len(sums) > 1:
                sums = add_neighbours(sums, add)
            output.store(output.address_at(position | {inner: start}), sums[0], stop - start)
