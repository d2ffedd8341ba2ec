"""Non-maximum suppression. The workspace holds the kept boxes' corners, a vector of boxes at a time."""

from dataclasses import dataclass

from upfold.backends.axes import C, N, X, Y
from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.kernels.inline import evaluate_inline
from upfold.backends.cpu.kernels.kernel import Arguments, Kernel
from upfold.backends.cpu.llvm.emitter import FLOAT, Carry
from upfold.ir.ops.suppress import CORNERS, overlaps


@dataclass(frozen=True)
class KeepBoxes(Kernel):
    def emit(self, k: Builder, arguments: Arguments) -> None:
        output, (boxes, counts, allowed), vector = arguments.output, arguments.inputs, k.lanes * FLOAT
        with output.positions([Y]) as row:
            with output.positions([X]) as place:
                k.write(output.address_at(row | place), k.integer(-1))
            count, kept = k.load_int(counts.address_at(row)).at_most(boxes.hi[C]), [k.integer(0)]
            with k.loop(0, count, 1, kept) as index, k.when(kept[0] < output.hi[X], kept):
                box = [
                    k.broadcast(boxes.address_at({N: row[Y], C: index, X: k.integer(i)}))
                    for i in range(CORNERS)
                ]
                state: Carry = [k.integer(0), k.integer(0, "i1")]
                with k.when(kept[0] > 0, state), k.until_done(state) as again:
                    others = [
                        k.load(arguments.workspace + state[0] * (CORNERS * FLOAT) + i * vector)
                        for i in range(CORNERS)
                    ]
                    exists = k.integers(range(k.lanes)) < kept[0] - state[0]
                    hits = exists & evaluate_inline(k, overlaps(), [*box, *others, k.broadcast(allowed.base)])
                    state[:] = [state[0] + k.lanes, hits.any()]
                    again.append(~state[1] & (state[0] < kept[0]))
                with k.when(~state[1], kept):
                    lane = kept[0] & k.lanes - 1
                    slot = arguments.workspace + ((kept[0] - lane) * CORNERS + lane) * FLOAT
                    for i, corner in enumerate(box):
                        k.store(slot + i * vector, corner, 1)
                    with k.when(kept[0] >= output.lo[X]):
                        k.write(output.address_at(row | {X: kept[0]}), index)
                    kept[0] += 1
