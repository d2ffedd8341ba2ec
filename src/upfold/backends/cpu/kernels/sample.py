"""Interpolation at computed coordinates. The taps of a vector of pixels serve all channels."""

from dataclasses import dataclass
from functools import reduce
from itertools import product
from operator import add, mul, or_
from typing import NamedTuple

from upfold.backends.axes import SPATIAL, C, N, X, Y, Z
from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.kernels.inline import evaluate_inline
from upfold.backends.cpu.kernels.kernel import Arguments, Kernel, sweep
from upfold.backends.cpu.kernels.walks import gathered, spilled
from upfold.backends.cpu.llvm.emitter import FLOAT, WORD, Count
from upfold.backends.cpu.llvm.values import Float, Int, Pointer
from upfold.ir.ops.sample import Sample


class _Tap(NamedTuple):
    offset: Int  # in bytes, of a pixel that exists
    weight: Float
    outside: Int  # all bits where a zero is to be read instead, and else none


@dataclass(frozen=True)
class Interpolate(Kernel):
    """Lanes hold the channels of a pixel if those are contiguous, and otherwise the pixels of a row."""

    op: Sample
    by_channels: bool

    def emit(self, k: Builder, arguments: Arguments) -> None:
        output, source = arguments.output, arguments.source
        with output.positions((N, Z, Y)) as row, k.repeat(output.lo[X], output.hi[X], k.lanes) as x:
            count = (output.hi[X] - x).at_most(k.lanes)
            taps = self._taps(arguments, row, k.integers(range(k.lanes)).at_most(count - 1) + x)
            origin = source.address_at({N: row[N], C: output.lo[C]})
            target = output.address_at(row | {X: x, C: output.lo[C]})
            (self._each_pixel if self.by_channels else self._each_plane)(
                arguments, taps, origin, target, count
            )

    def _taps(self, arguments: Arguments, row: dict[int, Int], columns: Int) -> list[_Tap]:
        source, *coordinates = arguments.inputs
        k, along_axes = source.k, []
        for axis, given in zip(SPATIAL[-len(coordinates) :], coordinates, strict=True):
            at = gathered(given, given.address_at(row), spilled(k, columns * given.stride[X]))
            operands, taps = [at, source.hi[axis].to_float().splat(k.lanes)], []
            for tap in self.op.taps():
                place, weight = (evaluate_inline(k, part, operands).to_float() for part in tap)
                index = place.to_int()
                taps.append(_Tap(index.at_least(0).resized("i64") * source.stride[axis], weight, index >> 31))
            along_axes.append(taps)
        return [
            _Tap(*(reduce(join, parts) for join, parts in zip((add, mul, or_), zip(*taps), strict=True)))  # noqa: B905
            for taps in product(*along_axes)
        ]

    def _each_plane(
        self, arguments: Arguments, taps: list[_Tap], origin: Pointer, target: Pointer, count: Int
    ) -> None:
        output, source, k = arguments.output, arguments.source, arguments.source.k
        offsets = [spilled(k, tap.offset) for tap in taps]
        with k.repeat(0, output.length(C)) as channel:
            plane, at = origin + channel * source.stride[C], target + channel * output.stride[C]
            total = _weighted(taps, [gathered(source, plane, each).to_float() for each in offsets])
            with k.when(count >= k.lanes):
                output.store(at, total)
            with k.when(count < k.lanes):
                output.store(at, total, count)

    def _each_pixel(
        self, arguments: Arguments, taps: list[_Tap], origin: Pointer, target: Pointer, count: Int
    ) -> None:
        output, source, k = arguments.output, arguments.source, arguments.source.k
        tables = [[spilled(k, vector) for vector in tap] for tap in taps]
        channels, step = output.length(C), output.stride[X]
        with k.repeat(0, count) as pixel:
            own = [
                _Tap(
                    k.load_int(offsets + pixel * WORD),
                    k.broadcast(weights + pixel * FLOAT),
                    k.broadcast(outside + pixel * FLOAT).bits(),
                )
                for offsets, weights, outside in tables
            ]
            starts, at = [origin + tap.offset for tap in own], target + pixel * step

            def blend(channel: Int, lanes: Count) -> None:
                values = [source.load(start + channel * source.item, lanes) for start in starts]
                output.store(at + channel * output.item, _weighted(own, values), lanes)

            sweep(output, at, channels, blend)


def _weighted(taps: list[_Tap], values: list[Float]) -> Float:
    first, *others = (
        (value.bits() & ~tap.outside).as_float() for tap, value in zip(taps, values, strict=True)
    )
    total = first * taps[0].weight
    for tap, value in zip(taps[1:], others, strict=True):
        total = total.plus_product(value, tap.weight)
    return total
