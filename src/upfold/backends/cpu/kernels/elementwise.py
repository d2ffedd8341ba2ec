"""A formula on every element."""

from dataclasses import dataclass

from upfold.backends.axes import Order
from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.kernels.formula import Formula
from upfold.backends.cpu.kernels.kernel import Arguments, Kernel, sweep
from upfold.backends.cpu.llvm.emitter import Count
from upfold.backends.cpu.llvm.values import Int


@dataclass(frozen=True)
class Map(Kernel):
    order: Order
    formula: Formula

    def emit(self, k: Builder, arguments: Arguments) -> None:
        output, formula = arguments.output, self.formula
        inputs = arguments.inputs
        *outer, second, inner = self.order
        # Where nothing lies between the innermost runs, they make one long run.
        width = output.length(inner)
        joined = output.is_dense(self.order, width)
        for view, kind in zip(inputs, formula.kinds, strict=True):
            joined &= (
                view.stride[second].equals(0) if kind == "repeated" else view.is_dense(self.order, width)
            )
        step = k.select(joined, output.length(second), k.integer(1))
        count, scalars = width * step, formula.load_scalars(k, arguments.scalars)
        with output.positions(outer) as position:
            position |= {second: output.lo[second], inner: output.lo[inner]}
            rows = [view.address_at(position) for view in (output, *inputs)]
            with k.repeat(0, output.length(second), step, rows):

                def apply(index: Int, lanes: Count) -> None:
                    operands = {
                        i: formula.load_operand(i, view, rows[i + 1], index, lanes)
                        for i, view in enumerate(inputs)
                    }
                    formula.store(output, rows[0] + index * output.item, lanes, operands, scalars)

                sweep(output, rows[0], count, apply)
                rows[:] = [
                    row + view.stride[second] for row, view in zip(rows, (output, *inputs), strict=True)
                ]
