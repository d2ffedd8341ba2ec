"""Several passes along each row, with the statistics of one feeding the next.

A pass goes through a block of rows before the next begins. So the rows' reductions, divisions and roots
overlap, where one row alone would wait for each.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from upfold.backends.axes import Order
from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.codegen.records import Number, Record
from upfold.backends.cpu.kernels.formula import Formula
from upfold.backends.cpu.kernels.formulas import bind
from upfold.backends.cpu.kernels.kernel import Arguments, Kernel, View, sweep
from upfold.backends.cpu.kernels.totals import Totals
from upfold.backends.cpu.llvm.emitter import CACHE_LINE, FLOAT, Count
from upfold.backends.cpu.llvm.values import Float, Int, Pointer


class RowRecord(Record):
    block = Number()  # rows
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
        return block * sum(CACHE_LINE + pitch * each.keeps_row for each in self.passes)

    def emit(self, k: Builder, arguments: Arguments) -> None:
        output, record, second, inner = (
            arguments.output,
            RowRecord(k, arguments.record),
            self.across,
            self.order[-1],
        )
        outer = [axis for axis in self.order[:-1] if axis != second]
        leading = next(each for each in self.passes if "full" in each.formula.kinds)
        length = arguments.inputs[leading.sources[leading.formula.kinds.index("full")]].hi[inner]
        with (
            output.positions(outer) as position,
            k.repeat(output.lo[second], output.hi[second], record.block) as first,
        ):
            count, position[second] = (output.hi[second] - first).at_most(record.block), first
            result, *strips = (
                _Strip(v, v.address_at(position), v.stride[second]) for v in (output, *arguments.inputs)
            )
            free, floats = arguments.workspace, View(k, output.address)
            for each, formula in zip(
                self.passes, bind([each.formula for each in self.passes], arguments.scalars), strict=True
            ):
                number = _Strip(floats, free, CACHE_LINE)
                values = (
                    _Strip(floats, free + record.block * CACHE_LINE, record.pitch)
                    if each.keeps_row
                    else number
                )
                free = values.start + record.block * values.step
                sources, evaluate = [strips[i] for i in each.sources], formula.loaded(k)
                is_last = len(strips) == len(arguments.inputs) + 2 * len(self.passes) - 2
                with k.repeat(0, count) as row:
                    value = _along(each, evaluate, sources, row, values)
                    target = result if is_last else number
                    if each.totals:
                        target.view.store(target.row(row), each.totals.along_row(k, length, value), 1)
                    elif "full" not in each.formula.kinds:
                        target.view.store(target.row(row), value(k.integer(0), 1), 1)
                    elif is_last:
                        _store_part(output, inner, result.row(row), value)
                    else:
                        with k.loop(0, length, k.lanes) as index:
                            value(index, length - index)
                strips += [values, number]


_Value = Callable[[Int, Count], Float]


def _along(
    each: Pass, evaluate: Callable[..., Float], sources: list[_Strip], row: Int, kept: _Strip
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
