"""Finds the first values of each line by a ranking.

Each value has an *entry*: an unsigned key, and then its position for ties. The least entry comes first.
"""

from collections.abc import Callable
from typing import NamedTuple

from upfold.backends.gpu.codegen.memory import Memory
from upfold.backends.gpu.codegen.values import Term, Value, as_value, call, literal, select
from upfold.backends.gpu.kernels.lines import own_line, shares_of
from upfold.backends.gpu.kernels.tensors import Finish, Position, Tensor, moved
from upfold.ir.ops.sort import ArgSort

_LAST_POSITION = 2**31 - 1


class _Entry(NamedTuple):
    key: Value
    tie: Value

    def precedes(self, other: "_Entry") -> Value:
        return (self.key < other.key) | (self.key.equals(other.key) & (self.tie < other.tie))


def arg_sort(op: ArgSort, finish: Finish, source: Tensor) -> str:
    if op.count == 1:
        _Line(op, finish, source, shares_of(source, op.axis)).find_first()
        return "arg max" if op.ranking.descending else "arg min"
    _Line(op, finish, source, shares_of(source, op.axis, alone=False)).sort()
    return "sort"


class _Line:
    def __init__(self, op: ArgSort, finish: Finish, source: Tensor, shares: int) -> None:
        self._k, self._ranking, self._source, self._output = source.k, op.ranking, source, finish.output
        self._axis, self._shares = source.axes[op.axis], shares
        self._start, self._share = own_line(source, self._axis, shares)
        self._length, self._count = source.extent[self._axis], finish.output.extent[self._axis]
        self._bits = max(8 * source.memory.item, 32)
        self._flip = _LAST_POSITION * op.ranking.last_first

    def find_first(self) -> None:
        k, shares = self._k, self._shares
        best = _Entry(*map(k.variable, self._entry(0)))

        def offer(position: Term) -> None:
            with k.when((entry := self._entry(position)).precedes(best)):
                k.set(best.key, entry.key)
                k.set(best.tie, entry.tie)

        with k.loop(self._share, self._length, shares, unroll=4) as position:
            offer(position)
        if shares > 1:
            leaders = Memory(k, k.local_words(shares), "int32")
            leaders.store(self._share, [best.tie ^ self._flip])
            k.barrier()
        with k.when(as_value(self._share).equals(0)):
            if shares > 1:
                with k.loop(1, shares) as other:
                    offer(leaders.load(other)[0].to("index"))
            self._output.write(self._start, [best.tie ^ self._flip])

    def sort(self) -> None:
        """Finds the last wanted entry bit by bit, and sorts those up to it in the output."""
        k, tally = self._k, Memory(self._k, self._k.local_words(1), "int32")
        key = self._bisect(tally, self._bits, lambda entry, bound: entry.key < bound)
        tie = self._bisect(tally, 31, lambda entry, bound: entry.precedes(_Entry(key, bound.to("index"))))
        self._clear(tally)
        with (
            k.loop(self._share, self._length, self._shares) as position,
            k.when(~_Entry(key, tie.to("index")).precedes(self._entry(position))),
        ):
            place = k.let(call("atomic_inc", "uint", tally.pointer).to("index"))
            self._output.write(self._at(place), [as_value(position)])
        # A bitonic network in which every exchange is ascending, so that missing entries can count as last.
        with k.loop(0, k.derived(_rounds, self._count)) as phase, k.loop(0, phase + 1) as step:
            k.statement("barrier(CLK_GLOBAL_MEM_FENCE)")
            distance = k.let(as_value(1).binary("<<", phase - step))
            mask = k.let(select(as_value(step).equals(0), distance * 2 - 1, distance))
            with k.loop(self._share, self._count, self._shares) as low:
                high = k.let(as_value(low) ^ mask)
                with k.when((low < high) & (high < self._count)):
                    first, second = (
                        self._output.read(self._at(place))[0].to("index") for place in (low, high)
                    )
                    with k.when(self._entry(second).precedes(self._entry(first))):
                        self._output.write(self._at(low), [second])
                        self._output.write(self._at(high), [first])

    def _bisect(self, tally: Memory, bits: int, precedes: Callable[[_Entry, Value], Value]) -> Value:
        """The largest bound that fewer than the wanted entries precede."""
        k, bound = self._k, self._k.variable(self._unsigned(0))
        with k.loop(0, bits) as turn:
            trial, own = k.let(bound | self._unsigned(1).binary("<<", bits - 1 - turn)), k.variable(0)
            with k.loop(self._share, self._length, self._shares, unroll=4) as position:
                k.set(own, own + precedes(self._entry(position), trial).to("index"))
            self._clear(tally)
            k.statement(call("atomic_add", "uint", tally.pointer, own.to("uint")))
            k.barrier()
            k.set(bound, select(tally.load(0)[0] < self._count, trial, bound))
        return bound

    def _clear(self, tally: Memory) -> None:
        self._k.barrier()
        with self._k.when(as_value(self._share).equals(0)):
            tally.store(0, [as_value(0)])
        self._k.barrier()

    def _entry(self, position: Term) -> _Entry:
        k, (value,), ranking = self._k, self._source.read(self._at(position)), self._ranking
        sign, every = self._unsigned(1 << self._bits - 1), self._unsigned((1 << self._bits) - 1)
        key = bits = k.let(value.bits_as(sign.type))
        if value.type in ("float", "double"):
            key = select(bits < sign, sign + bits, sign - (bits ^ sign))
        elif not value.type.startswith("u"):
            key = bits ^ sign
        key = key ^ every if ranking.descending else key
        if value.type in ("float", "double"):
            key = select(call("isnan", "bool", value), self._unsigned(0) if ranking.nan_first else every, key)
        return _Entry(k.let(key), k.let(as_value(position) ^ self._flip))

    def _unsigned(self, number: int) -> Value:
        return literal(number, "uint64" if self._bits > 32 else "uint32")

    def _at(self, position: Term) -> Position:
        return moved(self._start, {self._axis: position})


def _rounds(count: int) -> int:
    return max(count - 1, 0).bit_length()
