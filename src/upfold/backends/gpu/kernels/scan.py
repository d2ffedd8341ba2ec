"""Counting, and running totals."""

from upfold.backends.axes import X
from upfold.backends.gpu.codegen.builder import Builder
from upfold.backends.gpu.codegen.formula import compute
from upfold.backends.gpu.codegen.memory import Memory
from upfold.backends.gpu.codegen.values import C_TYPES, Term, Value, as_value, at_most, literal
from upfold.backends.gpu.kernels.elements import each_element
from upfold.backends.gpu.kernels.lines import own_line, shares_of
from upfold.backends.gpu.kernels.sums import CompensatedSum
from upfold.backends.gpu.kernels.tensors import Finish, Position, Tensor, moved
from upfold.ir.ops.indexing import combined
from upfold.ir.ops.scan import Iota, Scan
from upfold.support.types import ComputeType, compute_type


class _Total:
    def __init__(self, k: Builder, op: Scan, kind: ComputeType) -> None:
        self._k, self._expr, self._value = (
            k,
            combined(op.operation, kind),
            k.variable(literal(op.neutral, kind)),
        )
        self._sum = CompensatedSum(k, self._value) if (op.operation, kind) == ("add", "float32") else None

    def add(self, term: Value) -> None:
        if self._sum:
            self._sum.add(term)
        else:
            self._k.set(self._value, compute(self._k, self._expr, [self._value, term]))

    def result(self) -> Value:
        return self._sum.result() if self._sum else self._k.variable(self._value)


def iota(op: Iota, finish: Finish, source: Tensor) -> str:
    each_element(finish, lambda position, count: [as_value(position[X])])
    return "count"


def scan(op: Scan, finish: Finish, source: Tensor) -> str:
    """Each work-item totals its stretch of a line, and then starts from those before it."""
    k, axis, kind = source.k, source.axes[op.axis], compute_type(source.dtype)
    # A stretch's product may overflow where no running one does.
    shares = shares_of(source, op.axis) if op.operation == "add" else 1
    (line, share), length = own_line(source, axis, shares), source.extent[axis]
    stretch, total = k.blocks(length, shares), _Total(k, op, kind)
    first, end = k.keep(share * stretch), k.keep(at_most(share * stretch + stretch, length))

    def at(index: Term) -> Position:
        return moved(line, {axis: length - 1 - index if op.reverse else index})

    if shares > 1:
        own = _Total(k, op, kind)
        totals = Memory(k, k.local_words(2 * shares).to(f"__local {C_TYPES[kind]} *"), kind)
        with k.loop(first, end) as index:
            own.add(source.read(at(index))[0])
        totals.store(share, [own.result()])
        k.barrier()
        with k.loop(0, share) as earlier:
            total.add(totals.load(earlier)[0])
    with k.loop(first, end) as index:
        before = total.result()
        total.add(source.read(at(index))[0])
        finish.store(at(index), [before if op.exclusive else total.result()])
    return "running sum" if op.operation == "add" else "running product"
