"""Non-maximum suppression. A work-group takes a list, and shares out the boxes that were kept."""

from upfold.backends.axes import C, N, X, Y
from upfold.backends.gpu.codegen.formula import compute
from upfold.backends.gpu.codegen.memory import Memory
from upfold.backends.gpu.codegen.values import Term, Value, as_value, at_most, call
from upfold.backends.gpu.kernels.tensors import Finish, Position, Tensor, moved
from upfold.ir.ops.suppress import CORNERS, Suppress, overlaps

_THREADS = 64  # detectors keep about a hundred boxes


def suppress(op: Suppress, finish: Finish, boxes: Tensor, counts: Tensor, allowed: Tensor) -> str:
    k, output, threads = boxes.k, finish.output, min(_THREADS, boxes.k.target.most_threads)
    (row,), thread = k.work_groups([output.extent[Y]], threads)
    # The last box that was found to overlap.
    dropped, kept, most = Memory(k, k.local_words(1), "int32"), k.variable(0), output.extent[X]

    def place(index: Term) -> Position:
        return moved([0] * 5, {Y: row, X: index})

    def corners(index: Term) -> list[Value]:
        return [boxes.read(moved([0] * 5, {N: row, C: index, X: i}))[0] for i in range(CORNERS)]

    # Each place is only ever used by one work-item.
    with k.loop(thread, most, threads) as index:
        output.write(place(index), [as_value(-1)])
    with k.when(thread.equals(0)):
        dropped.store(0, [as_value(-1)])
    count = k.let(at_most(counts.read(place(0))[0].to("index"), boxes.extent[C]))
    with k.loop(0, count) as index:
        k.barrier()
        with k.when(kept < most), k.loop(thread, kept, threads) as other:
            pair = [*corners(index), *corners(output.read(place(other))[0].to("index"))]
            with k.when(compute(k, overlaps(), [*pair, *allowed.read([0] * 5)])):
                k.statement(call("atomic_xchg", "uint", dropped.pointer, as_value(index).to("uint")))
        k.barrier()
        with k.when((kept < most) & ~dropped.load(0)[0].equals(index)):
            with k.when(thread.equals(kept % threads)):
                output.write(place(kept), [as_value(index)])
            k.set(kept, kept + 1)
    return "suppress boxes"
