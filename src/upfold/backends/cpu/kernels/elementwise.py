"""A formula on every element."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import reduce

from upfold.backends.axes import Order
from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.kernels.formula import Formula
from upfold.backends.cpu.kernels.kernel import Arguments, Kernel, View, sweep, vectors_between
from upfold.backends.cpu.llvm.emitter import FLOAT, Count
from upfold.backends.cpu.llvm.values import Int


@dataclass(frozen=True)
class Map(Kernel):
    order: Order
    formula: Formula

    def emit(self, k: Builder, arguments: Arguments) -> None:
        output, formula = arguments.output, self.formula
        views, scalars = [output, *arguments.inputs], formula.load_scalars(k, arguments.scalars)
        count, row_count, row_strides, steps = self._loops(k, views)
        with ExitStack() as loops:
            position = {axis: output.lo[axis] for axis in self.order}
            for axis, step in reversed(steps.items()):
                position[axis] = loops.enter_context(k.repeat(output.lo[axis], output.hi[axis], step))
            rows = [view.address_at(position) for view in views]

            def apply(index: Int, lanes: Count) -> None:
                operands = {
                    i: formula.load_operand(i, view, rows[i + 1], index, lanes)
                    for i, view in enumerate(arguments.inputs)
                }
                formula.store(output, rows[0] + index * output.item, lanes, operands, scalars)

            with k.repeat(0, row_count, 1, rows):
                rest = count
                # LLVM works on whole registers of bytes where the formula allows it.
                if all(view.item == 1 for view in views) and formula.is_short_and_integral:
                    with (
                        k.longer_vectors(FLOAT),
                        k.when(is_long := count >= k.lanes),
                        vectors_between(k, k.integer(0), count, k.lanes) as index,
                    ):
                        apply(index, None)
                    rest = k.select(is_long, k.integer(0), count)
                sweep(output, rows[0], rest, apply)
                rows[:] = [row + stride for row, stride in zip(rows, row_strides, strict=True)]

    def _loops(self, k: Builder, views: list[View]) -> tuple[Int, Int, list[Int], dict[int, Int]]:
        """Joins axes into one long run, from the innermost on, for as long as no view has a gap.

        Gives the run's length, the length and strides of the axis that ends it, and the steps for loops over
        the outer axes, in which those that are covered already take a single turn.
        """
        inner, second, *outer = reversed(self.order)
        items = [
            0 if kind == "repeated" else view.item
            for view, kind in zip(views, ("full", *self.formula.kinds), strict=True)
        ]
        count, rows, is_open = views[0].length(inner), k.integer(1), k.integer(1, "i1")
        strides, steps = [k.integer(0)] * len(views), {}
        for axis in (second, *outer):
            length = views[0].length(axis)
            if axis != second:
                steps[axis] = k.select(is_open, length, k.integer(1))
            follows = [
                view.stride[axis].equals(count * item) for view, item in zip(views, items, strict=True)
            ]
            joins = reduce(Int.__and__, follows) | length.equals(1)
            ends, is_open = is_open & ~joins, is_open & joins
            rows, count = k.select(ends, length, rows), k.select(is_open, count * length, count)
            strides = [
                k.select(ends, view.stride[axis], old) for view, old in zip(views, strides, strict=True)
            ]
        return count, rows, strides, steps
