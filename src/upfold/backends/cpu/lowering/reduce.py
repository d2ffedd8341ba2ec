"""A statistic along any one axis, in either order."""

from dataclasses import dataclass
from math import prod

from upfold.backends.axes import Order, tensor_axes
from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.kernels.kernel import Arguments, Kernel, View, sweep
from upfold.backends.cpu.kernels.storage import converted
from upfold.backends.cpu.kernels.totals import Total, Totals
from upfold.backends.cpu.llvm.emitter import Count
from upfold.backends.cpu.llvm.values import Int, Pointer
from upfold.backends.cpu.stage import Call, Input, Stage, all_of, along, reach_along
from upfold.backends.cpu.target import Target
from upfold.ir.ops.reduce import Reduce, total_type
from upfold.ir.values import Value
from upfold.support.types import Shape

_ROW_CYCLES = 25  # to combine a vector's lanes and divide, which is mostly latency


def reduce_stage(op: Reduce, x: Value, shape: Shape, order: Order, target: Target) -> Stage:
    (place,), length = op.axes, shape[op.axes[0]]
    axis = tensor_axes(x.rank)[place]
    kind = total_type(op.statistic, x.dtype)
    totals = Totals(op.statistic, kind == "float32" and not op.picks, kind)
    # A total may take two registers, and the terms need some too.
    kernel = Reduction(totals, order, axis, target.isa.registers // 4)
    per_output = length / target.lanes + (_ROW_CYCLES if axis == order[-1] else 1)
    # Only a fixed length bounds the scratch that a nested producer would take.
    reach = reach_along(axis, all_of(length)) if x.shape[place] == length > 0 else None
    return Stage(
        f"{op.statistic} over axes [{place}]",
        (Input(x, reach),),
        lambda: [Call(kernel)],
        lambda box: prod(box) * per_output,
        order,
        unit=along(order[-1], 1 if axis == order[-1] else target.lanes),
    )


@dataclass(frozen=True)
class Reduction(Kernel):
    totals: Totals
    order: Order
    axis: int
    vectors: int  # side by side, if the axis is not the innermost

    def emit(self, k: Builder, arguments: Arguments) -> None:
        output, source, (*outer, inner) = arguments.output, arguments.source, self.order
        count = source.hi[self.axis]
        with output.positions(outer) as position:
            position[inner] = output.lo[inner]
            start, target = source.address_at(position), output.address_at(position)

            def term(index: Int, lanes: Count) -> Total:
                return self._term(source, start + index * source.item, lanes)

            if self.axis == inner:
                output.store_value(target, self.totals.along_row(k, count, term, source.dtype), 1)
                return

            def across_rows(index: Int, lanes: Count, vectors: int = 1) -> None:
                first, step = start + index * source.item, source.stride[self.axis]

                def load(row: Int, vector: int) -> Total:
                    return self._term(source, first + row * step + vector * k.lanes * source.item, lanes)

                totals = [self.totals.widened(self.totals.neutral(k, source.dtype))] * vectors
                self.totals.add(k, totals, count, load)
                for v, total in enumerate(totals):
                    place = target + (index + v * k.lanes) * output.item
                    output.store_value(place, self.totals.result(total, count), lanes)

            length, width = output.length(inner), self.vectors * k.lanes
            done = length // width * width
            with k.loop(0, done, width) as index:
                across_rows(index, None, self.vectors)
            rest = target + done * output.item
            sweep(output, rest, length - done, lambda index, lanes: across_rows(done + index, lanes))

    def _term(self, source: View, address: Pointer, count: Count = None) -> Total:
        return converted(source.load_value(address, count), self.totals.kind)
