"""Kernels that find or follow positions, one element at a time."""

from dataclasses import dataclass

from upfold.backends.cpu.codegen.builder import Builder, Carry
from upfold.backends.cpu.kernels.kernel import Arguments, Kernel, Order, X, for_moving
from upfold.backends.cpu.kernels.storage import load_bits


@dataclass(frozen=True)
class FindLargest(Kernel):
    order: Order
    axis: int

    def emit(self, k: Builder, arguments: Arguments) -> None:
        output, source = arguments.output, arguments.source
        step, count = source.stride[self.axis], source.hi[self.axis]
        with output.positions(self.order) as position:
            start = source.address_at(position)
            best: Carry = [source.load(start, 1).lane(0), k.integer(0), start]
            with k.loop(1, count, 1, best) as index:
                largest, place, address = best
                value = source.load(address + step, 1).lane(0)
                wins = largest < value
                best[:] = [k.select(wins, value, largest), k.select(wins, index, place), address + step]
            output.store(output.address_at(position), best[1].to_float().splat(k.lanes), 1)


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
