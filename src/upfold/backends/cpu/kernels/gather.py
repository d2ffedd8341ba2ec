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
_ROWS_AHEAD, _LINES_AHEAD = 12, 3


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
                fault.least, fault.size_of_axis = least, size
                fault.index = index.lane(wrong.lane_bits().trailing_zeros())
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
        box, views = box_of(output, self.axes), (source, positions, output)
        rows, count = rows_of(box, *views, apart=self.axis)
        by_rows = _is_one_for_each_row(positions, inner, count) & int(inner != self.axis)
        by_vectors = positions.stride[inner].equals(positions.item) & output.stride[inner].equals(output.item)
        by_vectors &= (output.length(inner) >= k.lanes) & int(source.dtype == output.dtype)
        if inner != self.axis:
            with k.when(by_rows):
                self._copy_rows(rows, count, *views)
        with k.when(by_vectors):
            self._gather_vectors(*views)
        pitch, last = source.stride[self.axis], source.hi[self.axis] - 1
        with (
            k.when(~(by_rows | by_vectors)),
            walk(box, *views, fixed={source: self.axis}) as (origin, place, target),
        ):
            copy_element(source, output, origin + _position(positions, place, last) * pitch, target)

    def _copy_rows(self, rows: Ranges, count: Int, source: View, positions: View, output: View) -> None:
        k, inner, pitch, last = source.k, self.axes[-1], source.stride[self.axis], source.hi[self.axis] - 1
        steps, size = (source.stride[inner], output.stride[inner]), count * source.item
        lead = k.integer(0)
        for stride in (positions.stride[axis] for axis in self.axes):
            lead = k.select(stride.equals(0), lead, stride * _ROWS_AHEAD)
        end = positions.address_at({axis: positions.hi[axis] - 1 for axis in self.axes}).to_int()
        with walk(rows, source, positions, output, fixed={source: self.axis}) as (origin, place, target):
            with k.when((place + lead).to_int().within(place.to_int(), end)):
                k.prefetch(coming := origin + _position(positions, place + lead, last) * pitch, 1)
                with k.when(size >= _LINES_AHEAD * CACHE_LINE):
                    for line in range(1, _LINES_AHEAD):
                        k.prefetch(coming + line * CACHE_LINE, 1)
            copy_line(
                source, output, origin + _position(positions, place, last) * pitch, target, count, steps
            )

    def _gather_vectors(self, source: View, positions: View, output: View) -> None:
        k, (*outer, inner), pitch = source.k, self.axes, source.stride[self.axis]
        step, last = k.integer(0) if inner == self.axis else source.stride[inner], source.hi[self.axis] - 1
        with (
            walk(box_of(output, outer), source, positions, output, fixed={source: self.axis}) as (
                origin,
                place,
                target,
            ),
            vectors_between(k, output.lo[inner], output.hi[inner], k.lanes) as i,
        ):
            if inner == self.axis and outer:
                # Reads that jump about a row hide from the processor that the next row is wanted.
                k.prefetch(origin + source.stride[outer[-1]] + i.at_most(last) * pitch, 1)
            places = _position(positions, place + i * positions.item, last, k.lanes)
            offsets = spilled(k, places * pitch + k.integers(range(k.lanes)) * step)
            k.write(target + i * output.item, gathered_bits(source, origin + i * step, offsets))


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
