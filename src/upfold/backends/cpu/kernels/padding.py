"""Copies with a shift, and fills whatever the source does not cover: padding, cropping and plain copies."""

from dataclasses import dataclass

from upfold.backends.axes import Order
from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.codegen.records import Numbers, Record
from upfold.backends.cpu.kernels.kernel import Arguments, Kernel, copy_run, sweep
from upfold.backends.cpu.llvm.emitter import FLOAT, Count
from upfold.backends.cpu.llvm.values import Int, Pointer


class ShiftRecord(Record):
    before = Numbers(5)  # output index = source index + before


@dataclass(frozen=True)
class Shift(Kernel):
    """The first scalar is the value to fill with. With `adds`, the second is added to what is copied.

    A second input, if there is one, holds the record.
    """

    order: Order
    adds: bool
    fill_bits: int | None = None  # in place of the scalar, for types that float32 does not hold

    def emit(self, k: Builder, arguments: Arguments) -> None:
        output, source = arguments.output, arguments.source
        record = arguments.inputs[1].base if arguments.inputs[1:] else arguments.record
        before, filler = ShiftRecord(k, record).before, k.broadcast(arguments.scalars)
        *outer, second, inner = self.order

        def covered(axis: int) -> tuple[Int, Int]:
            """The part of the box that the source covers, counted from the box's start."""
            shift, size = before[axis] - output.lo[axis], output.length(axis)
            lo = (source.lo[axis] + shift).at_least(0).at_most(size)
            return lo, (source.hi[axis] + shift).at_least(lo).at_most(size)

        def fill(target: Pointer, count: Int) -> None:
            def store(index: Int, lanes: Count) -> None:
                address = target + index * output.item
                if self.fill_bits is None:
                    output.store(address, filler, lanes)
                else:
                    k.store(address, k.integers([self.fill_bits] * k.lanes, f"i{8 * output.item}"), lanes)

            sweep(output, target, count, store)

        def copy(origin: Pointer, target: Pointer, count: Int) -> None:
            def add(index: Int, lanes: Count) -> None:
                value = source.load(origin + index * source.item, lanes)
                output.store(target + index * output.item, value + addend, lanes)

            if self.adds:
                addend = k.broadcast(arguments.scalars + FLOAT)
                sweep(output, target, count, add)
            else:
                copy_run(source, output, origin, target, count)

        width, inner_part, second_part = output.length(inner), covered(inner), covered(second)
        # Where nothing lies between the innermost runs, they make one long run.
        joined = output.is_dense(self.order, width) & source.is_dense(self.order, width)
        joined &= (inner_part[1] - inner_part[0]).equals(width)
        step = k.select(joined, output.length(second), k.integer(1))
        part = [
            k.select(joined, whole * width, run) for whole, run in zip(second_part, inner_part, strict=True)
        ]
        with output.positions(outer) as position, k.repeat(output.lo[second], output.hi[second], step) as row:
            position |= {second: row, inner: output.lo[inner]}
            origin = {axis: index - before[axis] for axis, index in position.items()}
            exists = joined | source.holds(second, origin[second])
            for axis in outer:
                exists &= source.holds(axis, origin[axis])
            lo, hi = (k.select(exists, end, k.integer(0)) for end in part)
            target = output.address_at(position)
            fill(target, lo)
            # Not by the stride, which is 0 along an axis of one element.
            first = origin.pop(inner) + lo
            copy(source.address_at(origin) + first * source.item, target + lo * output.item, hi - lo)
            fill(target + hi * output.item, width * step - hi)
