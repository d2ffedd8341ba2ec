"""Finds the first values of each line by a ranking.

Values become *keys*: signed integers of which the least comes first. An *entry* is a key with its position in
the low half, so no two entries are equal.
"""

from dataclasses import dataclass
from typing import Any, Literal, cast

from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.kernels.kernel import Arguments, Kernel, View, sweep
from upfold.backends.cpu.kernels.shuffles import across_lanes
from upfold.backends.cpu.kernels.walks import box_of, copy_element, gathered, in_vectors, spilled, walk
from upfold.backends.cpu.llvm.emitter import WORD, Carry, Count
from upfold.backends.cpu.llvm.values import Float, Int, Number, Pointer, Unsigned
from upfold.ir.ops.sort import Ranking

# Only the first; insertion of each new entry; or merge sort whenever twice the count have come together.
Method = Literal["first", "insertion", "merge"]
_LAST_POSITION = 2**31 - 1


def _most(key: Int) -> int:
    return (1 << int(key.element[1:]) - 1) - 1


def _keys(ranking: Ranking, source: View, value: Number) -> Int:
    k = source.k
    if isinstance(value, Float):
        bits = value.bits()
        size = bits & _most(bits)
        key = k.select(bits < 0, -size, size)
        nan = key.like(~_most(key) if ranking.nan_first else _most(key))
        return k.select(value.is_nan(), nan, ~key if ranking.descending else key)
    key = value.resized("i64" if source.item == WORD else "i32")
    if isinstance(key, Unsigned):
        key = Int(k.code, key.element, key.lanes, key.ref) ^ ~_most(key)
    return ~key if ranking.descending else key


class _Leaders:
    """In each lane, the first key so far and its position. Positions must come in rising order."""

    def __init__(self, ranking: Ranking, source: View) -> None:
        k = source.k
        self._ranking, self._source = ranking, source
        key = k.integer(0, "i64" if source.item == WORD else "i32").splat(k.lanes)
        self.carry: Carry = [key.like(_most(key)), k.integer(0, "i32").splat(k.lanes)]

    def add(self, values: Number, positions: Int, exists: Int | None = None) -> None:
        k, key = self._source.k, _keys(self._ranking, self._source, values)
        wins = key <= self.carry[0] if self._ranking.last_first else key < self.carry[0]
        wins = wins if exists is None else wins & exists
        self.carry[:] = [k.select(wins, key, self.carry[0]), k.select(wins, positions, self.carry[1])]

    def overall(self) -> Int:
        k = self._source.k
        keys, positions = cast(list[Int], self.carry)
        flip = _LAST_POSITION * self._ranking.last_first
        leads = keys.equals(across_lanes(keys, Int.at_most))
        first = across_lanes(k.select(leads, positions ^ flip, positions.like(_LAST_POSITION)), Int.at_most)
        return (first.lane(0) ^ flip).resized("i64")


@dataclass(frozen=True)
class FirstAcross(Kernel):
    """Each lane has a line of its own, and they lie `across` an axis, which may be `contiguous`."""

    ranking: Ranking
    axis: int
    outer: tuple[int, ...]
    across: int
    contiguous: bool

    def emit(self, k: Builder, arguments: Arguments) -> None:
        output, source = arguments.output, arguments.source
        start, length, step = output.lo[self.across], source.hi[self.axis], source.stride[self.axis]
        width, pitch = output.length(self.across), source.stride[self.across]
        dense = (gap := output.stride[self.across]).equals(WORD)
        with walk(box_of(output, self.outer), source, output) as (origin, target):

            def find(i: Int, lanes: Count) -> None:
                leaders, column = _Leaders(self.ranking, source), origin + (start + i) * pitch
                offsets = spilled(k, k.integers(range(k.lanes)).at_most(width - 1) * pitch)
                with k.repeat(0, length, 1, leaders.carry) as index:
                    at = column + index * step
                    values = (
                        source.load_value(at, lanes) if self.contiguous else gathered(source, at, offsets)
                    )
                    leaders.add(values, index.resized("i32").splat(k.lanes))
                found, at = leaders.carry[1].resized("i64"), target + (start + i) * gap
                with k.when(dense):
                    k.store(at, found, lanes)
                with k.when(~dense), k.repeat(0, k.lanes if lanes is None else lanes) as lane:
                    k.write(at + lane * gap, found.lane(lane))

            sweep(output, target + start * WORD, width, find)


@dataclass(frozen=True)
class RankLines(Kernel):
    """The workspace holds two lists of entries, and then the line unless that is `contiguous`."""

    ranking: Ranking
    axis: int
    outer: tuple[int, ...]
    contiguous: bool
    method: Method

    @staticmethod
    def list_bytes(count: Any, lanes: int, item: int) -> Any:
        """For a count that is a number, or one in the kernel."""
        return (count * 2 + lanes) * (2 * max(item, 4))

    def emit(self, k: Builder, arguments: Arguments) -> None:
        output, source, axis = arguments.output, arguments.source, self.axis
        length, count = source.hi[axis], output.hi[axis]
        room = self.list_bytes(count, k.lanes, source.item)
        with walk(box_of(output, self.outer), source, output) as (line, target):
            if not self.contiguous:
                origin, step, line = line, source.stride[axis], arguments.workspace + room * 2
                with k.repeat(0, length) as index:
                    copy_element(source, source, origin + index * step, line + index * source.item)
            if self.method == "first":
                k.write(target, self._first(source, line, length))
                return
            entries = _Entries(source, self.ranking, count, arguments.workspace, arguments.workspace + room)
            entries.collect(line, length, self.method == "merge")
            with k.repeat(output.lo[axis], count) as index:
                k.write(target + index * output.stride[axis], entries.position(index))

    def _first(self, source: View, line: Pointer, length: Int) -> Int:
        k, leaders = source.k, _Leaders(self.ranking, source)

        def add(index: Int, lanes: Count) -> None:
            positions = k.integers(range(k.lanes), "i32") + index.resized("i32")
            exists = None if lanes is None else positions < length.resized("i32")
            leaders.add(source.load_value(line + index * source.item, lanes), positions, exists)

        in_vectors(k, length, add, leaders.carry)
        return leaders.overall()


class _Entries:
    """The first `count` entries of a line. Most vectors take only a comparison with the limit."""

    def __init__(self, source: View, ranking: Ranking, count: Int, held: Pointer, spare: Pointer) -> None:
        self._k, self._source, self._ranking, self._count = source.k, source, ranking, count
        self._half = 64 if source.item == WORD else 32
        self._key, self._entry, self._size = f"i{self._half}", f"i{2 * self._half}", self._half // 4
        self._lists: Carry = [held, spare]
        self._flip = _LAST_POSITION * ranking.last_first

    def collect(self, line: Pointer, length: Int, merges: bool) -> None:
        k, any_key = self._k, self._k.integer((1 << self._half - 1) - 1, self._key)
        # How many entries there are, the last key that may still join them, and the next position.
        state: Carry = [k.integer(0), any_key, k.integer(0), *self._lists]
        capacity = self._count * 2
        with k.until_done(state) as unfinished:
            self._lists = state[3:]
            with k.until_done(state) as again:
                for whole in (True, False):
                    rest = length - state[2]
                    wanted = rest >= k.lanes if whole else rest.within(1, k.lanes) & (state[0] < capacity)
                    with k.when(wanted, state):
                        self._offer(line, None if whole else rest, state, merges)
                again.append((state[2] < length) & (state[0] < capacity))
            if merges:
                self._sort(state[0])
                state[:] = [self._count, self._limit(), state[2], *self._lists]
            unfinished.append(state[2] < length)

    def position(self, index: Int) -> Int:
        return self._read(self._lists[0], index).resized("i32").resized("i64") ^ self._flip

    def _offer(self, line: Pointer, lanes: Count, state: Carry, merges: bool) -> None:
        k, start = self._k, state[2]
        keys = _keys(
            self._ranking, self._source, self._source.load_value(line + start * self._source.item, lanes)
        )
        joins = keys <= state[1]
        joins = joins if lanes is None else joins & (k.integers(range(k.lanes)) < lanes)
        with k.when(joins.any(), state):
            listed = spilled(k, keys)
            state.append(joins.lane_bits())
            with k.until_done(state) as again:
                lane = state[-1].trailing_zeros()
                key = k.read(Int, self._key, listed + lane * (self._half // 8)).resized(self._entry)
                entry = key << self._half | (start + lane ^ self._flip).resized(self._entry)
                if merges:
                    k.write(self._lists[0] + state[0] * self._size, entry)
                    state[0] += 1
                else:
                    self._insert(entry, state[0])
                    state[0] = (state[0] + 1).at_most(self._count)
                state[-1] &= state[-1] - 1
                again.append(state[-1] > 0)
            state.pop()
            if not merges:
                with k.when(state[0].equals(self._count), state):
                    state[1] = self._limit()
        state[2] = start + k.lanes

    def _insert(self, entry: Int, filled: Int) -> None:
        k, entries, place = self._k, self._lists[0], [filled]
        with k.when(filled > 0, place), k.until_done(place) as again:
            before = self._read(entries, place[0] - 1)
            moves = entry < before
            with k.when(moves, place):
                k.write(entries + place[0] * self._size, before)
                place[0] -= 1
            again.append(moves & (place[0] > 0))
        k.write(entries + place[0] * self._size, entry)

    def _sort(self, filled: Int) -> None:
        """Merges runs of doubling width, each only as far as the count. No branch depends on the entries."""
        k = self._k
        state: Carry = [*self._lists, k.integer(1)]
        none = k.integer((1 << 2 * self._half - 1) - 1, self._entry)
        with k.until_done(state) as again:
            runs, merged, width = state
            with k.repeat(0, filled, width * 2) as start:
                middle, end = (start + width).at_most(filled), (start + width * 2).at_most(filled)
                heads = [start, middle]
                with k.repeat(start, end.at_most(start + self._count), 1, heads) as index:
                    left = k.select(heads[0] < middle, self._read(runs, heads[0]), none)
                    right = k.select(heads[1] < end, self._read(runs, heads[1]), none)
                    k.write(merged + index * self._size, left.at_most(right))
                    step = (right < left).resized("i64")
                    heads[:] = [heads[0] + 1 - step, heads[1] + step]
            state[:] = [merged, runs, width * 2]
            again.append(state[2] < filled)
        self._lists = state[:2]

    def _limit(self) -> Int:
        key = (self._read(self._lists[0], self._count - 1) >> self._half).resized(self._key)
        return key if self._ranking.last_first else key.at_least(-_most(key)) - 1

    def _read(self, entries: Pointer, index: Int) -> Int:
        return self._k.read(Int, self._entry, entries + index * self._size)
