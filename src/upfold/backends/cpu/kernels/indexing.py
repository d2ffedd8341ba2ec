"""Kernels that find or follow positions."""

import math
from dataclasses import dataclass

from upfold.backends.axes import Order, X
from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.kernels.kernel import Arguments, Kernel, View, for_moving, vectors_between
from upfold.backends.cpu.kernels.shuffles import across_lanes
from upfold.backends.cpu.kernels.storage import load_bits
from upfold.backends.cpu.llvm.emitter import Carry
from upfold.backends.cpu.llvm.values import Float, Int, Pointer


@dataclass(frozen=True)
class FindLargest(Kernel):
    order: Order
    axis: int

    def emit(self, k: Builder, arguments: Arguments) -> None:
        output, source = arguments.output, arguments.source
        count = source.hi[self.axis]
        by_vectors = (count >= k.lanes) & int(self.axis == self.order[-1])
        with output.positions(self.order) as position:
            start, place = source.address_at(position), [k.constant(0)]
            with k.when(by_vectors, place):
                place[0] = self._by_vectors(source, start, count)
            with k.when(~by_vectors, place):
                place[0] = self._one_by_one(source, start, count).to_float().splat(k.lanes)
            output.store(output.address_at(position), place[0], 1)

    def _one_by_one(self, source: View, start: Pointer, count: Int) -> Int:
        k, step = source.k, source.stride[self.axis]
        best: Carry = [source.load(start, 1).lane(0), k.integer(0)]
        with k.loop(1, count, 1, best) as index:
            value = source.load(start + index * step, 1).lane(0)
            wins = best[0] < value
            best[:] = [k.select(wins, value, best[0]), k.select(wins, index, best[1])]
        place: Int = best[1]
        return place

    def _by_vectors(self, source: View, start: Pointer, count: Int) -> Float:
        """Finds the largest value, and then the least position that has it."""
        k = source.k

        def most(a: Float, b: Float) -> Float:
            return k.select(a < b, b, a)

        largest = [source.load(start)]
        with vectors_between(k, k.integer(0), count, k.lanes, largest) as index:
            largest[0] = most(largest[0], source.load(start + index * source.item))
        top, negated = across_lanes(largest[0], most), [k.constant(-math.inf)]
        with vectors_between(k, k.integer(0), count, k.lanes, negated) as index:
            places = (k.integers(range(0, -k.lanes, -1), "i32") - index.resized("i32")).to_float()
            lesser = source.load(start + index * source.item) < top
            negated[0] = k.select(lesser, negated[0], most(negated[0], places))
        return across_lanes(negated[0], most).apply("fabs")


@dataclass(frozen=True)
class LookUp(Kernel):
    """The inputs are the positions and the table."""

    order: Order

    def emit(self, k: Builder, arguments: Arguments) -> None:
        source = arguments.source
        table, output = for_moving(arguments.inputs[1], arguments.output)
        *outer, second, inner = self.order
        width, entries, last = output.length(inner), table.base, table.hi[X] - 1
        joined = output.is_dense(self.order, width) & source.is_dense(self.order, width)
        step = k.select(joined, output.length(second), k.integer(1))
        with output.positions(outer) as position, k.repeat(output.lo[second], output.hi[second], step) as row:
            position |= {second: row, inner: output.lo[inner]}
            positions, target = source.address_at(position), output.address_at(position)
            with k.repeat(0, width * step) as i:
                address = positions + i * source.item
                if source.dtype.startswith("float"):
                    index = source.load(address, 1).lane(0).to_int()
                else:
                    index = load_bits(k, source.dtype, address, 1).lane(0) + (
                        128 if source.dtype == "int8" else 0
                    )
                index = index.resized("i64", signed=True).at_least(0).at_most(last)
                output.store(target + i * output.item, table.load(entries + index * table.item, 1), 1)
