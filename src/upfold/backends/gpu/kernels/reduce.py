"""Statistics over whole axes. Terms are taken in a fixed order, so results repeat."""

from collections.abc import Sequence
from contextlib import ExitStack
from math import gcd

import numpy as np

from upfold.backends.axes import NHWC, C, X
from upfold.backends.gpu.codegen.builder import Builder
from upfold.backends.gpu.codegen.memory import WORD, Memory
from upfold.backends.gpu.codegen.values import (
    C_TYPES,
    Term,
    Value,
    all_hold,
    as_value,
    at_most,
    call,
    literal,
    number,
    select,
)
from upfold.backends.gpu.kernels.elements import each_element
from upfold.backends.gpu.kernels.tensors import Finish, Position, Tensor, moved
from upfold.ir.ops.reduce import Reduce, Statistic, neutral, total_type
from upfold.support.types import ComputeType

UNROLL = 4  # so that several loads are under way
# A work-group, and how many of its neighbours read along the contiguous axis: a cache line's worth.
_THREADS, _LINE_VECTORS, _LINE_ELEMENTS = 128, 8, 32


def reduce(op: Reduce, finish: Finish, source: Tensor) -> str:
    axes, length = [source.axes[axis] for axis in op.axes], source.shape[op.axes[0]]
    is_short = isinstance(length, int) and length < _LINE_ELEMENTS
    if (axes == [source.order[-1]] and not is_short) or (axes == [X] and source.order == NHWC):
        _reduce_together(op.statistic, axes[0], source, finish)
    else:
        _reduce_in_order(op.statistic, axes, source, finish)
    return f"{op.statistic} over axes {list(op.axes)}"


class Totals:
    """A `long` sum keeps what each addition rounds away (Knuth's TwoSum): not every device has float64."""

    def __init__(self, source: Tensor, statistic: Statistic, count: int, long: bool = True) -> None:
        self._k, self._statistic = source.k, statistic
        self.kind, self.neutral = total_type(statistic, source.dtype), neutral(statistic, source.dtype)
        self.values = [self._k.variable(literal(self.neutral, self.kind)) for _ in range(count)]
        compensated = long and statistic in ("sum", "mean") and self.kind == "float32"
        self.errors = [self._k.variable(number(0)) for _ in range(count)] if compensated else []

    def add(self, values: Sequence[Value]) -> None:
        k = self._k
        for index, (total, value) in enumerate(zip(self.values, values, strict=True)):
            value = k.let(value.to(total.type))
            if self._statistic in ("max", "min"):
                beats = total < value if self._statistic == "max" else value < total
                if self.kind.startswith("float"):
                    beats |= call("isnan", "bool", value)
                k.set(total, select(beats, value, total))
                continue
            if not self.errors:
                k.set(total, _combined(total, "*" if self._statistic == "prod" else "+", value))
                continue
            new = k.variable(total + value)
            taken, error = k.variable(new - total), self.errors[index]
            lost = error + ((total - (new - taken)) + (value - taken))
            lost = k.variable(select(call("isfinite", "bool", new), lost, number(0)))
            # The total takes back what it can, or the error would become a long sum itself.
            rough, new = new, k.variable(new + lost)
            k.set(error, lost - (new - rough))
            k.set(total, new)

    def result(self, count: Term) -> list[Value]:
        if self._statistic != "mean":
            sums = zip(self.values, self.errors, strict=False)  # an infinite sum's error is NaN
            return [select(call("isfinite", "bool", a), a + b, a) for a, b in sums] or self.values
        if self.kind == "float64":
            return [total.binary("/", as_value(count).to("double")) for total in self.values]
        k, divisor = self._k, as_value(count).to("float")
        means = [k.let(call("divide", "float", total, divisor)) for total in self.values]
        for index, error in enumerate(self.errors):
            rough = means[index]
            rest = call("fma", "float", -rough, divisor, self.values[index]) + error
            mended = k.let(rough + call("divide", "float", rest, divisor))
            means[index] = k.let(select(call("isfinite", "bool", mended), mended, rough))
        return means


def _combined(a: Value, operator: str, b: Value) -> Value:
    """In C, only unsigned integers may wrap around."""
    if a.type not in ("int", "long"):
        return a.binary(operator, b)
    return a.bits_as(f"u{a.type}").binary(operator, b.bits_as(f"u{a.type}")).bits_as(a.type)


def _reduce_in_order(statistic: Statistic, axes: Sequence[int], source: Tensor, finish: Finish) -> None:
    """One work-item takes all the terms of an output."""
    k = source.k
    size = k.count(*(source.extent[axis] for axis in axes))

    def make(position: Position, count: int) -> list[Value]:
        totals = Totals(source, statistic, count)
        with ExitStack() as loops:
            indices = {a: loops.enter_context(k.loop(0, source.extent[a], unroll=UNROLL)) for a in axes}
            totals.add(source.read(moved(position, indices), count))
        return totals.result(size)

    each_element(finish, make, rows=1)


def _reduce_together(statistic: Statistic, axis: int, source: Tensor, finish: Finish) -> None:
    """A work-group makes `width` vectors of outputs, and takes the terms of each in `shares`."""
    k, length, threads = source.k, source.extent[axis], min(_THREADS, source.k.target.most_threads)
    contiguous, lanes = axis == source.order[-1], 1 if axis == C else gcd(source.alignment, 4)
    grid = {a: k.blocks(source.extent[a], lanes if a == C else 1) for a in source.order if a != axis}
    if contiguous:
        width = max(threads // _LINE_ELEMENTS, 1)
    else:
        width = min((source.channels or _LINE_VECTORS * lanes) // lanes, _LINE_VECTORS, threads)
    shares, outputs = threads // width, k.count(*grid.values())
    (group,), thread = k.work_groups([k.blocks(outputs, width)], width * shares)
    share, column = (thread % shares, thread // shares) if contiguous else (thread // width, thread % width)
    wanted = k.let(group * width + column)
    place = dict(zip(grid, k.split(at_most(wanted, outputs - 1), list(grid.values())), strict=True))
    position = [k.keep(place.get(a, 0) * (lanes if a == C else 1)) for a in range(5)]
    totals = Totals(source, statistic, lanes)
    with k.loop(share, length, shares, UNROLL) as index:
        totals.add(source.read(moved(position, {axis: index}), lanes))
    values, errors = (_local(k, width * shares * lanes, totals.kind) for _ in range(2))
    values.store(thread * lanes, totals.values)
    if totals.errors:
        errors.store(thread * lanes, totals.errors)
    k.barrier()
    with k.when(all_hold(as_value(share).equals(0), wanted < outputs)):
        with k.loop(1, shares, unroll=UNROLL) as other:
            at = k.let((thread + other * (1 if contiguous else width)) * lanes)
            totals.add(values.load(at, lanes))
            if totals.errors:
                for own, theirs in zip(totals.errors, errors.load(at, lanes), strict=True):
                    k.set(own, own + theirs)
        finish.store(position, totals.result(length))


def _local(k: Builder, count: int, kind: ComputeType) -> Memory:
    words = k.local_words(count * np.dtype(kind).itemsize // WORD)
    return Memory(k, words.to(f"__local {C_TYPES[kind]} *"), kind)
