"""Counting, and running totals."""

from upfold.backends.axes import X
from upfold.backends.gpu.codegen.memory import Memory
from upfold.backends.gpu.codegen.values import C_TYPES, Term, as_value, at_most
from upfold.backends.gpu.kernels.elements import each_element
from upfold.backends.gpu.kernels.lines import own_line, shares_of
from upfold.backends.gpu.kernels.tensors import Finish, Position, Tensor, moved
from upfold.backends.gpu.kernels.totals import Totals
from upfold.ir.ops.scan import Iota, Scan


def iota(op: Iota, finish: Finish, source: Tensor) -> str:
    each_element(finish, lambda position, count: [as_value(position[X])])
    return "count"


def scan(op: Scan, finish: Finish, source: Tensor) -> str:
    """Each work-item totals its stretch of a line, and then starts from those before it."""
    k, axis = source.k, source.axes[op.axis]
    # A stretch's product may overflow where no running one does.
    shares = shares_of(source, op.axis) if op.operation == "add" else 1
    (line, share), length = own_line(source, axis, shares), source.extent[axis]
    stretch = k.blocks(length, shares)
    total = Totals(k, "sum" if op.operation == "add" else "prod", source.dtype, 1)
    first, end = k.keep(share * stretch), k.keep(at_most(share * stretch + stretch, length))

    def at(index: Term) -> Position:
        return moved(line, {axis: length - 1 - index if op.reverse else index})

    if shares > 1:
        own = Totals(k, "sum", source.dtype, 1)
        with k.loop(first, end) as index:
            own.add(source.read(at(index)))
        # Two words hold a float32 sum and its error, or any other total.
        states = Memory(k, k.local_words(2 * shares).to(f"__local {C_TYPES[own.kind]} *"), own.kind)
        states.store(share * len(own.state), own.state)
        k.barrier()
        with k.loop(0, share) as earlier:
            total.join(states.load(earlier * len(own.state), len(own.state)))
    with k.loop(first, end) as index:
        before = k.variable(*total.result(length))
        total.add(source.read(at(index)))
        finish.store(at(index), [before] if op.exclusive else total.result(length))
    return "running sum" if op.operation == "add" else "running product"
