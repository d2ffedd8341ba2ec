"""Maxima and means over windows, which may be as large as a whole axis."""

from dataclasses import dataclass

from upfold.backends.axes import C, N, X, Y, Z
from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.codegen.records import Numbers, Record
from upfold.backends.cpu.kernels.kernel import Arguments, Kernel, View
from upfold.backends.cpu.kernels.totals import Totals
from upfold.backends.cpu.llvm.values import Float, Int, Pointer


class PoolRecord(Record):
    kernel = Numbers(4)
    stride = Numbers(4)
    dilation = Numbers(4)
    before = Numbers(4)
    # How much of the padding counts toward a mean's divisor.
    counted_before = Numbers(4)
    counted_after = Numbers(4)


@dataclass(frozen=True)
class Window:
    """Along one axis, the bytes to loop over, and how many taps count."""

    start: Int
    taps: Int
    step: Int
    counted: Int


def window_at(record: PoolRecord, source: View, axis: int, index: Int, dilated: bool = False) -> Window:
    origin, dilation = index * record.stride[axis] - record.before[axis], record.dilation[axis]

    def taps_before(bound: Int) -> Int:
        count = (bound - origin).ceil_div(dilation) if dilated else bound - origin
        return count.at_least(0).at_most(record.kernel[axis])

    first = taps_before(source.lo[axis])
    counted = taps_before(source.hi[axis] + record.counted_after[axis]) - taps_before(
        source.lo[axis] - record.counted_before[axis]
    )
    start = (origin + first * dilation) * source.stride[axis]
    return Window(start, taps_before(source.hi[axis]) - first, dilation * source.stride[axis], counted)


@dataclass(frozen=True)
class Pooling(Kernel):
    totals: Totals
    width: int  # channels in a vector
    vectors: int  # at a time
    dilated: bool

    def emit(self, k: Builder, arguments: Arguments) -> None:
        record, output, source = PoolRecord(k, arguments.record), arguments.output, arguments.source
        with output.positions((N, Z, Y)) as position:
            z, y = (window_at(record, source, axis, position[axis], self.dilated) for axis in (Z, Y))
            origin, target = (
                source.address_at({N: position[N]}) + (z.start + y.start),
                output.address_at(position),
            )
            with k.repeat(output.lo[X], output.hi[X]) as index:
                x = window_at(record, source, X, index, self.dilated)
                counted = z.counted * y.counted * x.counted
                with k.repeat(output.lo[C], output.hi[C], self.width * self.vectors) as channel:
                    last = output.hi[C] - self.width
                    offsets = [(channel + i * self.width).at_most(last) for i in range(self.vectors)]
                    totals = self._reduce(source, origin + x.start, offsets, z, y, x)
                    for offset, total in zip(offsets, totals, strict=True):
                        result = self.totals.result(total, counted)
                        output.store(
                            target + (index * output.stride[X] + offset * output.item), result, self.width
                        )

    def _reduce(
        self, source: View, origin: Pointer, offsets: list[Int], z: Window, y: Window, x: Window
    ) -> list[Float]:
        k = source.k
        totals = [self.totals.widened(self.totals.neutral(k))] * self.vectors
        with k.loop(0, z.taps, 1, totals) as plane, k.loop(0, y.taps, 1, totals) as row:
            start = origin + (plane * z.step + row * y.step)

            def load(column: Int, vector: int) -> Float:
                return source.load(start + column * x.step + offsets[vector] * source.item, self.width)

            self.totals.add(k, totals, x.taps, load)
        return totals
