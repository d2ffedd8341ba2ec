"""Maxima and means, over windows or whole axes."""

from collections.abc import Sequence
from contextlib import ExitStack
from math import gcd, inf, prod

import numpy as np

from upfold.backends.axes import N, X, Y
from upfold.backends.gpu.codegen.memory import Memory
from upfold.backends.gpu.codegen.values import (
    Term,
    Value,
    all_hold,
    as_value,
    at_most,
    call,
    number,
    select,
    within,
)
from upfold.backends.gpu.kernels.elements import each_element
from upfold.backends.gpu.kernels.tensors import Finish, Position, Tensor, moved
from upfold.ir.ops.pooling import MOST_PLAIN_TERMS, Pool, Statistic

_UNROLL = 4
_ROW_THREADS, _ROW_CHANNEL_THREADS = 128, 8


class _Totals:
    """A `long` sum keeps what each addition rounds away (Knuth's TwoSum): not every device has float64."""

    def __init__(self, source: Tensor, statistic: Statistic, count: int, long: bool = True) -> None:
        self._k, self._mean = source.k, statistic == "mean"
        least = -inf if source.dtype.startswith("float") else np.iinfo(source.dtype).min
        self.neutral = 0 if self._mean else least
        self.values = [self._k.variable(number(self.neutral)) for _ in range(count)]
        self.errors = [self._k.variable(number(0)) for _ in range(count)] if long and self._mean else []

    def add(self, values: Sequence[Value]) -> None:
        k = self._k
        for index, (total, value) in enumerate(zip(self.values, values, strict=True)):
            value = k.let(value.to("float"))
            if not self._mean:
                k.set(total, select((total < value) | call("isnan", "bool", value), value, total))
                continue
            new = k.variable(total + value)
            if self.errors:
                taken, error = k.variable(new - total), self.errors[index]
                lost = error + ((total - (new - taken)) + (value - taken))
                lost = k.variable(select(call("isfinite", "bool", new), lost, number(0)))
                # The total takes back what it can, or the error would become a long sum itself.
                rough, new = new, k.variable(new + lost)
                k.set(error, lost - (new - rough))
            k.set(total, new)

    def result(self, count: Term) -> list[Value]:
        if not self._mean:
            return self.values
        k, divisor = self._k, as_value(count).to("float")
        means = [k.let(call("divide", "float", total, divisor)) for total in self.values]
        for index, error in enumerate(self.errors):
            rough = means[index]
            rest = call("fma", "float", -rough, divisor, self.values[index]) + error
            mended = k.let(rough + call("divide", "float", rest, divisor))
            means[index] = k.let(select(call("isfinite", "bool", mended), mended, rough))
        return means


def pool(op: Pool, source: Tensor, finish: Finish) -> None:
    k, axes, name = source.k, source.axes[2:], source.name
    pads = k.sizes(
        2 * len(axes),
        lambda shapes: [p for w, n in zip(op.windows, shapes[name][2:], strict=True) for p in w.pads(n)],
    )

    def make(position: Position, count: int) -> list[Value]:
        long = prod(window.kernel for window in op.windows) > MOST_PLAIN_TERMS
        totals, counted = _Totals(source, op.statistic, count, long), k.variable(0)
        with ExitStack() as loops:
            origin, padded = list(position), []
            for axis, window, before, after in zip(axes, op.windows, pads[::2], pads[1::2], strict=True):
                tap = loops.enter_context(k.loop(0, window.kernel, unroll=_UNROLL if axis == X else 1))
                origin[axis] = k.let(position[axis] * window.stride + tap * window.dilation - before)
                padded.append(within(origin[axis] + before, source.extent[axis] + before + after))
            exists = k.check(source.holds(origin, axes))
            totals.add(source.read(origin, count, exists, totals.neutral))
            k.set(counted, counted + select(all_hold(*padded) if op.count_padding else exists, 1, 0))
        return totals.result(counted)

    each_element(finish, make, rows=1)


def reduce_in_order(statistic: Statistic, axes: Sequence[int], source: Tensor, finish: Finish) -> None:
    """One work-item takes all the terms of an output."""
    k = source.k

    def make(position: Position, count: int) -> list[Value]:
        totals, size = _Totals(source, statistic, count), as_value(1)
        with ExitStack() as loops:
            indices = {a: loops.enter_context(k.loop(0, source.extent[a], unroll=_UNROLL)) for a in axes}
            totals.add(source.read(moved(position, indices), count))
        for axis in axes:
            size = as_value(size * source.extent[axis])
        return totals.result(size)

    each_element(finish, make, rows=1)


def reduce_rows(statistic: Statistic, source: Tensor, finish: Finish) -> None:
    """A work-group shares one row's pixels out, for a few vectors of channels."""
    k, lanes, length = source.k, gcd(source.alignment, 4), source.extent[X]
    vectors = source.channels // lanes
    width = min(vectors, _ROW_CHANNEL_THREADS, k.target.most_threads)
    shares = min(_ROW_THREADS, k.target.most_threads) // width
    (*row, block), thread = k.work_groups([*source.extent[N : Y + 1], -(-vectors // width)], width * shares)
    share, column = k.split(thread, [shares, width])
    vector = k.let(block * width + column)
    position = [*row, 0, k.let(at_most(vector, vectors - 1) * lanes)]
    totals = _Totals(source, statistic, lanes)
    with k.loop(share, length, shares, _UNROLL) as x:
        totals.add(source.read(moved(position, {X: x}), lanes))
    values, errors = (Memory(k, k.local_words(width * shares * lanes), "float32") for _ in range(2))
    values.store(thread * lanes, totals.values)
    if totals.errors:
        errors.store(thread * lanes, totals.errors)
    k.barrier()
    with k.when(all_hold(thread < width, vector < vectors)):
        with k.loop(1, shares, unroll=_UNROLL) as other:
            at = k.let((other * width + thread) * lanes)
            totals.add(values.load(at, lanes))
            if totals.errors:
                for own, theirs in zip(totals.errors, errors.load(at, lanes), strict=True):
                    k.set(own, own + theirs)
        finish.store(position, totals.result(length))
