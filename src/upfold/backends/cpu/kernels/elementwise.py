"""A formula on every element."""

from dataclasses import dataclass

from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.codegen.values import Int
from upfold.backends.cpu.kernels.formula import Formula
from upfold.backends.cpu.kernels.kernel import Arguments, Kernel, Order, sweep


@dataclass(frozen=True)
class Map(Kernel):
    order: Order
    formula: Formula

    def emit(self, k: Builder, arguments: Arguments) -> None:
        output, formula = arguments.output, self.formula
        inputs = [arguments.input(i) for i in range(len(formula.broadcast))]
        *outer, second, inner = self.order
        # Where nothing lies between the innermost runs, they make one long run.
        joined = output.is_dense(self.order, output.length(inner))
        for view, broadcast in zip(inputs, formula.broadcast, strict=True):
            joined &= (
                view.stride[second].equals(0)
                if broadcast
                else view.is_dense(self.order, output.length(inner))
            )
        step = k.select(joined, output.length(second), k.integer(1))
        count, scalars = output.length(inner) * step, formula.load_scalars(k, arguments.scalars)
        with output.positions(outer) as position:
            position |= {second: output.lo[second], inner: output.lo[inner]}
            rows = [view.address_at(position) for view in (output, *inputs)]
            with k.repeat(0, output.length(second), step, rows):

                def apply(offset: Int, lanes: Int | int | None) -> None:
                    operands = [
                        formula.load_operand(k, i, row, offset, lanes) for i, row in enumerate(rows[1:])
                    ]
                    k.store(rows[0] + offset, formula.emit(k, operands, scalars), lanes)

                sweep(k, count, apply)
                rows[:] = [
                    row + view.stride[second] for row, view in zip(rows, (output, *inputs), strict=True)
                ]
