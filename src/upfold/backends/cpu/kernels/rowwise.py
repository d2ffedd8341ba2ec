"""Several passes along each row, with the statistics of one feeding the next.

A pass goes through a block of rows before the next begins. The rows' statistics then fill one vector, so that
combining lanes, divisions and roots are paid once for the block.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from upfold.backends.axes import Order
from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.codegen.records import Number, Record
from upfold.backends.cpu.kernels.formula import Formula
from upfold.backends.cpu.kernels.formulas import bind
from upfold.backends.cpu.kernels.kernel import Arguments, Kernel, View, sweep
from upfold.backends.cpu.kernels.shuffles import add_neighbours
from upfold.backends.cpu.kernels.totals import Totals
from upfold.backends.cpu.llvm.emitter import CACHE_LINE, FLOAT, Count
from upfold.backends.cpu.llvm.values import Float, Int, Pointer

_Value = Callable[[Int, Count], Float]
_LANE_TOTALS = 16 * 2 * CACHE_LINE  # bytes for a vector of float64 from each row


class RowRecord(Record):
    block = Number()  # rows, at most a vector of them
    pitch = Number()  # the bytes of a row in the workspace


class Pass(NamedTuple):
    """Its `sources` count the kernel's inputs, and then two for each pass: its values, and their total."""

    formula: Formula
    sources: tuple[int, ...]
    totals: Totals | None = None
    keeps_row: bool = False  # whether a later pass reads a whole row of its values


class _Strip(NamedTuple):
    """Where a block's rows lie."""

    view: View  # for the type
    start: Pointer
    step: Int | int

    def row(self, index: Int) -> Pointer:
        return self.start + index * self.step


@dataclass(frozen=True)
class Rows(Kernel):
    """The last pass makes the output."""

    order: Order
    across: int  # the axis along which a block's rows follow each other
    passes: tuple[Pass, ...]

    def workspace(self, block: int, pitch: int) -> int:
        return _LANE_TOTALS + sum(CACHE_LINE + block * pitch * each.keeps_row for each in self.passes)

    def emit(self, k: Builder, arguments: Arguments) -> None:
        output, record = arguments.output, RowRecord(k, arguments.record)
        with (
            output.positions([axis for axis in self.order[:-1] if axis != self.across]) as position,
            k.repeat(output.lo[self.across], output.hi[self.across], record.block) as first,
        ):
            block = _Block(self, arguments, position | {self.across: first})
            formulas = bind([each.formula for each in self.passes], arguments.scalars)
            for number, (each, formula) in enumerate(zip(self.passes, formulas, strict=True), 1):
                block.add(each, formula.loaded(k), number == len(self.passes))


class _Block:
    def __init__(self, kernel: Rows, arguments: Arguments, corner: dict[int, Int]) -> None:
        output, across, self._inner = arguments.output, kernel.across, kernel.order[-1]
        self._k, self._record = output.k, RowRecord(output.k, arguments.record)
        self._output, *self._strips = (
            _Strip(view, view.address_at(corner), view.stride[across]) for view in (output, *arguments.inputs)
        )
        leading = next(each for each in kernel.passes if "full" in each.formula.kinds)
        self._source = self._strips[leading.sources[leading.formula.kinds.index("full")]]
        self._count = (output.hi[across] - corner[across]).at_most(self._record.block)
        self._lane_totals, self._free = arguments.workspace, arguments.workspace + _LANE_TOTALS
        self._floats, self._has_read = View(self._k, output.address), False

    def add(self, each: Pass, evaluate: Callable[..., Float], is_last: bool) -> None:
        k, length, output = self._k, self._source.view.hi[self._inner], self._output
        values = numbers = _Strip(self._floats, self._free, FLOAT)
        self._free += CACHE_LINE
        if each.keeps_row:
            values = _Strip(self._floats, self._free, self._record.pitch)
            self._free += self._record.block * self._record.pitch
        sources = [self._strips[i] for i in each.sources]
        self._strips += [values, numbers]
        along = partial(_along, each, evaluate, sources, values)
        if each.totals:
            k.store(numbers.start, self._totals(each.totals, length, along))
        elif "full" in each.formula.kinds:
            with k.repeat(0, self._count) as row:
                if is_last:
                    _store_part(output.view, self._inner, output.row(row), along(row))
                    return
                value = along(row)
                with k.loop(0, length, k.lanes) as index:
                    value(index, length - index)
        elif all(strip.view is self._floats for strip in sources):
            k.store(numbers.start, evaluate(*(k.load(strip.start) for strip in sources)))
        else:
            with k.repeat(0, self._count) as row:
                k.store(numbers.row(row), along(row)(row, 1), 1)
        if is_last:
            with k.repeat(0, self._count) as row:
                output.view.store(output.row(row), k.load(numbers.row(row), 1), 1)

    def _totals(self, totals: Totals, length: Int, along: Callable[[Int], _Value]) -> Float:
        """One for each row."""
        k, size = self._k, self._k.lanes * (2 * FLOAT if totals.in_float64 else FLOAT)
        with k.repeat(0, self._count) as row:
            value = self._fetching(along(row), row) if self._has_read else along(row)
            k.write(self._lane_totals + row * size, total := totals.by_lane(k, length, value))
        self._has_read = True
        vectors = [
            k.read(Float, total.element, self._lane_totals + i * size, k.lanes) for i in range(k.lanes)
        ]
        while vectors[1:]:
            vectors = add_neighbours(vectors, partial(totals.combine, k))
        result: Float = totals.result(vectors[0], length)
        return result

    def _fetching(self, value: _Value, row: Int) -> _Value:
        """A pass that finds its row in cache has time to ask for the output, and for the next block."""
        wanted = (self._output, self._output.row(row)), (self._source, self._source.row(row + self._count))

        def fetching(index: Int, lanes: Count) -> Float:
            for strip, start in wanted:
                self._k.prefetch(start + index * strip.view.item, level=1)
            return value(index, lanes)

        return fetching


def _along(
    each: Pass, evaluate: Callable[..., Float], sources: list[_Strip], kept: _Strip, row: Int
) -> _Value:
    """The pass's values in one row, by their first index and count."""
    k, formula, starts = kept.view.k, each.formula, [strip.row(row) for strip in sources]

    def operand(i: int, index: Int, lanes: Count) -> Any:
        return formula.load_operand(i, sources[i].view, starts[i], index, lanes)

    repeated = {i: operand(i, row, 1) for i, kind in enumerate(formula.kinds) if kind == "repeated"}

    def value(index: Int, lanes: Count) -> Float:
        result = evaluate(
            *(repeated[i] if i in repeated else operand(i, index, lanes) for i in range(len(sources)))
        )
        if each.keeps_row:
            k.store(kept.row(row) + index * FLOAT, result)
        return result

    return value


def _store_part(output: View, axis: int, row: Pointer, value: _Value) -> None:
    """The box may hold less than the whole row."""
    first = output.lo[axis]
    target = row + first * output.item
    sweep(
        output,
        target,
        output.length(axis),
        lambda index, lanes: output.store(target + index * output.item, value(first + index, lanes), lanes),
    )
