"""Kernels that check and follow positions. `axes` are those to loop over, from the outermost inwards."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import cast

from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.execution.tables import Fault
from upfold.backends.cpu.kernels.inline import evaluate_inline
from upfold.backends.cpu.kernels.kernel import Arguments, Kernel, View, for_moving, vectors_between
from upfold.backends.cpu.kernels.storage import converted
from upfold.backends.cpu.kernels.walks import (
    Ranges,
    box_of,
    copy_element,
    copy_line,
    gathered_bits,
    in_vectors,
    rows_of,
    spilled,
    walk,
)
from upfold.backends.cpu.llvm.emitter import CACHE_LINE, Count
from upfold.backends.cpu.llvm.values import Int, Pointer, Unsigned
from upfold.ir.ops.indexing import Reduction, combined

_SHORTEST_RUN = 4  # fewer elements are faster moved one by one
# A row that is wanted so much later has its start fetched, after which the processor sees the pattern.
_ROWS_AHEAD, _LINES_AHEAD = 6, 3


@dataclass(frozen=True)
class CheckIndices(Kernel):
    axes: tuple[int, ...]
    from_end: bool

    def emit(self, k: Builder, arguments: Arguments) -> Int:
        output, source, inner = arguments.output, arguments.source, self.axes[-1]
        size, fault = k.load_int(arguments.inputs[1].base), Fault(k, arguments.workspace)
        least = -size if self.from_end and source.dtype.startswith("int") else k.integer(0)
        rows, width = rows_of(box_of(output, self.axes), source, output)
        steps = source.stride[inner], output.stride[inner]
        contiguous = steps[0].equals(source.item) & steps[1].equals(output.item)
        k.write(fault.call, k.integer(0))

        def check(origin: Pointer, target: Pointer, lanes: Count) -> None:
            index = cast(Int, converted(source.load_value(origin, lanes), "int64"))
            wrong = ~index.within(least, size)
            if lanes is not None:
                wrong &= k.integers(range(k.lanes)) < lanes
            with k.when(wrong.any()):
                k.write(fault.call, k.integer(1))
                fault.least, fault.size_of_axis, fault.index = (
                    least,
                    size,
                    index.lane(wrong.lane_bits().trailing_zeros()),
                )
            k.store(target, k.select(wrong, index.like(0), index + (index >> 63 & size)), lanes)

        with walk(rows, source, output) as (origin, target):
            with k.when(contiguous):
                in_vectors(
                    k, width, lambda i, n: check(origin + i * source.item, target + i * output.item, n)
                )
            with k.when(~contiguous), k.loop(0, width) as i:
                check(origin + i * steps[0], target + i * steps[1], 1)
        return k.load_int(fault.call)


@dataclass(frozen=True)
class TakeAlong(Kernel):
    axes: tuple[int, ...]
    axis: int

    def emit(self, k: Builder, arguments: Arguments) -> None:
        output, (source, positions), inner = arguments.output, arguments.inputs, self.axes[-1]
        box, pitch, last = box_of(output, self.axes), source.stride[self.axis], source.hi[self.axis] - 1
        views, fixed = (source, positions, output), {source: self.axis}
        rows, count = rows_of(box, *views, apart=self.axis)
        by_rows = _is_one_for_each_row(positions, inner, count) & int(inner != self.axis)
        by_vectors = positions.stride[inner].equals(positions.item) & output.stride[inner].equals(output.item)
        by_vectors &= (output.length(inner) >= k.lanes) & int(source.dtype == output.dtype)
        with k.when(~(by_rows | by_vectors)), walk(box, *views, fixed=fixed) as (origin, place, target):
            copy_element(source, output, origin + _position(positions, place, last) * pitch, target)
        with (
            k.when(by_vectors),
            walk(box_of(output, self.axes[:-1]), *views, fixed=fixed) as (origin, place, target),
        ):
            step = k.integer(0) if inner == self.axis else source.stride[inner]
            with vectors_between(k, output.lo[inner], output.hi[inner], k.lanes) as i:
                if inner == self.axis and self.axes[:-1]:
                    # Reads that jump about a row hide from the processor that the next row is wanted.
                    k.prefetch(origin + source.stride[self.axes[-2]] + i.at_most(last) * pitch, 1)
                places = _position(positions, place + i * positions.item, last, k.lanes)
                offsets = spilled(k, places * pitch + k.integers(range(k.lanes)) * step)
                k.write(target + i * output.item, gathered_bits(source, origin + i * step, offsets))
        if inner == self.axis:
            return
        with k.when(by_rows):
            steps = source.stride[inner], output.stride[inner]
            lead = positions.stride[self.axes[-2] if self.axes[:-1] else inner] * _ROWS_AHEAD
            end = positions.address_at({axis: positions.hi[axis] - 1 for axis in self.axes}).to_int()
            with walk(rows, *views, fixed=fixed) as (origin, place, target):
                later = place + lead
                later = k.select(later.to_int().within(place.to_int(), end), later, place)
                coming = origin + _position(positions, later, last) * pitch
                for line in range(_LINES_AHEAD):
                    k.prefetch(coming + (count * source.item - 1).at_most(line * CACHE_LINE), 1)
                origin += _position(positions, place, last) * pitch
                copy_line(source, output, origin, target, count, steps)


@dataclass(frozen=True)
class PutAlong(Kernel):
    """A box goes through all the updates of its lines, in order, and applies those that fall into it."""

    axes: tuple[int, ...]
    axis: int
    reduction: Reduction

    def emit(self, k: Builder, arguments: Arguments) -> None:
        output, (source, positions, updates), inner = arguments.output, arguments.inputs, self.axes[-1]
        lines, count = rows_of(box_of(output, self.axes), source, output)
        with walk(lines, source, output) as (origin, target):
            copy_line(source, output, origin, target, count, (source.stride[inner], output.stride[inner]))

        box = {axis: (output.lo[axis], output.hi[axis].at_most(updates.hi[axis])) for axis in self.axes}
        box[self.axis] = (k.integer(0), updates.hi[self.axis])
        pitch, last = output.stride[self.axis], source.hi[self.axis] - 1
        first, end, views = output.lo[self.axis], output.hi[self.axis], (updates, positions, output)
        rows, width = rows_of(box, *views, apart=self.axis)
        by_rows = _is_one_for_each_row(positions, inner, width)
        by_rows &= updates.stride[inner].equals(updates.item) & output.stride[inner].equals(output.item)

        def update(origin: Pointer, target: Pointer, lanes: Count) -> None:
            if self.reduction == "replace" and isinstance(lanes, int):
                copy_element(updates, output, origin, target)
            elif self.reduction == "replace":
                update_bits, output_bits = for_moving(updates, output)
                output_bits.store(target, update_bits.load(origin, lanes), lanes)
            else:
                values = [output.load_value(target, lanes), updates.load_value(origin, lanes)]
                output.store_value(
                    target, evaluate_inline(k, combined(self.reduction, output.dtype), values), lanes
                )

        def update_row(origin: Pointer, target: Pointer) -> None:
            in_vectors(k, width, lambda i, n: update(origin + i * updates.item, target + i * output.item, n))

        def each(ranges: Ranges, apply: Callable[[Pointer, Pointer], None]) -> None:
            with walk(ranges, *views, fixed={output: self.axis}) as (origin, place, target):
                position = _position(positions, place, last)
                with k.when(position.within(first, end)):
                    apply(origin, target + position * pitch)

        with k.when(~by_rows | int(inner == self.axis)):
            each(box, partial(update, lanes=1))
        if inner != self.axis:
            with k.when(by_rows):
                each(rows, update_row)


def _is_one_for_each_row(positions: View, inner: int, width: Int) -> Int:
    return positions.stride[inner].equals(0) & (width >= _SHORTEST_RUN)


def _position(positions: View, address: Pointer, last: Int, lanes: int = 0) -> Int:
    given = positions.k.read(Int, f"i{8 * positions.item}", address, lanes).resized("i64", signed=True)
    return given.named(Unsigned(given.code, "i64", lanes, given.ref).at_most(last).ref)
