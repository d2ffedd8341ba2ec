"""Non-maximum suppression. The workspace holds the kept boxes' corners, a vector of boxes at a time."""

from dataclasses import dataclass
from typing import cast

from upfold.backends.axes import C, N, X, Y
from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.kernels.inline import evaluate_inline
from upfold.backends.cpu.kernels.kernel import Arguments, Kernel, View
from upfold.backends.cpu.llvm.emitter import FLOAT
from upfold.backends.cpu.llvm.values import Float, Int, Pointer
from upfold.ir.ops.suppress import CORNERS, overlaps


@dataclass(frozen=True)
class KeepBoxes(Kernel):
    def emit(self, k: Builder, arguments: Arguments) -> None:
        output, (boxes, counts, allowed) = arguments.output, arguments.inputs
        with output.positions([Y]) as row:
            with output.positions([X]) as place:
                k.write(output.address_at(row | place), k.integer(-1))
            count, kept = k.load_int(counts.address_at(row)).at_most(boxes.hi[C]), [k.integer(0)]
            with k.loop(0, count, 1, kept) as index, k.when(kept[0] < output.hi[X], kept):
                box = [
                    k.broadcast(boxes.address_at({N: row[Y], C: index, X: k.integer(i)}))
                    for i in range(CORNERS)
                ]
                with k.when(~_overlaps_any(box, arguments.workspace, kept[0], allowed), kept):
                    lane = kept[0] & k.lanes - 1
                    slot = arguments.workspace + ((kept[0] - lane) * CORNERS + lane) * FLOAT
                    for i, corner in enumerate(box):
                        k.store(slot + i * k.lanes * FLOAT, corner, 1)
                    with k.when(kept[0] >= output.lo[X]):
                        k.write(output.address_at(row | {X: kept[0]}), index)
                    kept[0] += 1


def _overlaps_any(box: list[Float], kept: Pointer, count: Int, allowed: View) -> Int:
    k = allowed.k
    state = [k.integer(0), k.integer(0, "i1")]
    with k.when(count > 0, state), k.until_done(state) as again:
        first = state[0]
        others = [k.load(kept + (first * CORNERS + i * k.lanes) * FLOAT) for i in range(CORNERS)]
        hits = cast(Int, evaluate_inline(k, overlaps(), [*box, *others, k.broadcast(allowed.base)]))
        state[:] = [first + k.lanes, (hits & (k.integers(range(k.lanes)) < count - first)).any()]
        again.append(~state[1] & (state[0] < count))
    return state[1]
