"""Attention in blocks of keys, with a running softmax.

Lanes hold queries. So the softmax never works across lanes, and keys and values are the dot tile's rows,
which it reads where they lie. Only the queries and the result are transposed. In bfloat16, keys and values
are first copied, a block at a time.

Sums are divided only at the end, so huge values may overflow them. Their queries are then done again, with
weights that add up to less than 1.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product
from typing import TypeVar

from upfold.backends.axes import AXES, X
from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.kernels.arithmetic import Arithmetic
from upfold.backends.cpu.kernels.dot import DotTile
from upfold.backends.cpu.kernels.formula import Formula
from upfold.backends.cpu.kernels.formulas import bind
from upfold.backends.cpu.kernels.kernel import Arguments, Kernel
from upfold.backends.cpu.kernels.matrix_parts import largest_bits
from upfold.backends.cpu.kernels.panels import Matrix, Side, pack_panel, pair_steps, panel_bytes
from upfold.backends.cpu.kernels.shuffles import transpose
from upfold.backends.cpu.kernels.storage import round_to_bfloat16
from upfold.backends.cpu.llvm.emitter import CACHE_LINE, FLOAT, WORD
from upfold.backends.cpu.llvm.values import Float, Int, Pointer
from upfold.support.types import LARGEST_FLOAT32

# In a block. Their weights then stay in the first cache, and rescaling the sums costs a few percent.
KEYS = 96
_SHARING_QUERIES = 384  # for one copy of the keys and values, which then costs a few percent

N = TypeVar("N", int, Int)


@dataclass(frozen=True)
class Attend(Kernel):
    """The first scalar scales the queries. Those of the three formulas follow."""

    tile: DotTile
    axis: int  # along which queries and keys follow each other
    lines: int  # of the cache, that are prefetched of each key and value
    score: Formula
    power: Formula  # of a score and the largest so far
    quotient: Formula

    @property
    def rounds(self) -> bool:
        return self.tile.arithmetic is Arithmetic.BFLOAT16

    @property
    def shares_copies(self) -> bool:
        return self.rounds

    @property
    def group(self) -> int:
        """How many queries go through the keys together."""
        return _SHARING_QUERIES if self.shares_copies else self.tile.columns

    @property
    def block_type(self) -> type["QueryBlock"]:
        return QueryBlock

    def workspace(self, depth: int, width: int) -> int:
        lanes = self.tile.lanes
        copies = panel_bytes(KEYS, _row_bytes(depth, lanes) + _row_bytes(width, lanes), lanes) * self.rounds
        return self.copies_at(depth, width) + copies

    def copies_at(self, depth: N, width: N) -> N:
        """In the workspace: after the scores, and what the queries keep."""
        return _own_steps(depth, width, self.tile) * (self.group * FLOAT) + self.scores_bytes

    @property
    def scores_bytes(self) -> int:
        return len(self.score.kinds) * panel_bytes(KEYS, self.tile.step_bytes, self.tile.lanes)

    def emit(self, k: Builder, arguments: Arguments) -> None:
        output, axis, length = arguments.output, self.axis, arguments.inputs[1].hi[self.axis]
        with (
            output.positions([other for other in AXES if other not in (axis, X)]) as batch,
            k.repeat(output.lo[axis], output.hi[axis], self.group) as query,
            k.until_done(is_redone := [k.integer(0, "i1")]) as again,
        ):
            for block in self._blocks(k, arguments, batch, query):
                block.start()
            with k.loop(0, length, KEYS) as first:
                count = (length - first).at_most(KEYS)
                keys, values = self._operands(k, arguments, batch | {axis: first}, count)
                for block in self._blocks(k, arguments, batch, query):
                    block.attend(first, count, keys, values, is_redone[0])
            k.write(overflows := k.local(WORD), k.integer(0))
            for block in self._blocks(k, arguments, batch, query):
                block.finish()
                with k.when(block.find_overflows()):
                    k.write(overflows, k.integer(1))
            again.append((k.load_int(overflows) > 0) & ~is_redone[0])
            is_redone[0] = k.integer(1, "i1")

    def _blocks(
        self, k: Builder, arguments: Arguments, batch: dict[int, Int], query: Int
    ) -> Iterator["QueryBlock"]:
        """Loops over a group of queries. It yields twice: for wide blocks, and for narrow ones at the end."""
        wide, narrow = self.tile, replace(self.tile, columns=k.lanes)
        size = (arguments.output.hi[self.axis] - query).at_most(self.group)
        with k.repeat(0, size, wide.columns) as first:
            count = (size - first).at_most(wide.columns)
            fills = count > wide.columns - k.lanes
            with k.when(fills):
                yield self.block_type(self, wide, arguments, batch, (query, first), count)
            with k.when(~fills), k.repeat(first, size, k.lanes) as at:
                yield self.block_type(
                    self, narrow, arguments, batch, (query, at), (size - at).at_most(k.lanes)
                )

    def _operands(
        self, k: Builder, arguments: Arguments, first: dict[int, Int], count: Int
    ) -> tuple[Matrix, Matrix]:
        """A block of keys, and its values transposed."""
        (queries, keys, values, *_), axis = arguments.inputs, self.axis
        depth, width = Side(queries.hi[X], keys.stride[X]), Side(arguments.output.hi[X], values.stride[X])
        by_key = Matrix(keys.address_at(first), Side(count, keys.stride[axis]), depth)
        by_column = Matrix(values.address_at(first), width, Side(count, values.stride[axis]))
        if not self.rounds:
            return by_key, by_column
        key_copy, word = arguments.workspace + self.copies_at(depth.length, width.length), k.integer(FLOAT)
        key_pitch, value_pitch = _row_bytes(depth.length, k.lanes), _row_bytes(width.length, k.lanes)
        value_copy = key_copy + key_pitch * (KEYS + 1)
        pack_panel(keys, by_key.start, by_key.rows, depth, key_copy, key_pitch)
        with k.repeat(0, count * key_pitch, k.lanes * FLOAT) as at:
            k.store(key_copy + (at >> 1), round_to_bfloat16(k, k.load(key_copy + at)))
        pack_panel(values, by_column.start, by_column.words, width, value_copy, value_pitch)
        pair_steps(k, value_copy, count, value_pitch)
        return (
            Matrix(key_copy, Side(count, key_pitch >> 1), Side(depth.length >> 1, word)),
            Matrix(value_copy, Side(width.length, word), Side(count + 1 >> 1, value_pitch)),
        )


def _row_bytes(floats: N, lanes: int) -> N:
    return (floats + (lanes - 1) & -lanes) * FLOAT


def _own_steps(depth: N, width: N, tile: DotTile) -> N:
    """The floats that each query keeps: its top score, total weight, scale of weights, itself and sums."""
    return (depth + (2 * tile.lanes - 1) & -2 * tile.lanes) + width + (4 + max(tile.rows, tile.lanes))


class QueryBlock:
    """`count` queries. `place` is their group's first, and theirs within the group."""

    def __init__(
        self,
        kernel: Attend,
        tile: DotTile,
        arguments: Arguments,
        batch: dict[int, Int],
        place: tuple[Int, Int],
        count: Int,
    ) -> None:
        self._kernel, self._tile, self._arguments = kernel, tile, arguments
        self._k = k = arguments.output.k
        self._batch, self._queries, self._count = batch, batch | {kernel.axis: place[0] + place[1]}, count
        self._place = place[1]
        self._depth, self._width = arguments.source.hi[X], arguments.output.hi[X]
        formulas = (kernel.score, kernel.power, kernel.quotient)
        self._score, self._power, self._quotient = bind(formulas, arguments.scalars + FLOAT)
        block = panel_bytes(KEYS, tile.step_bytes, k.lanes)
        self._scores = [arguments.workspace + i * block for i in range(len(kernel.score.kinds))]
        own = arguments.workspace + kernel.scores_bytes
        own += place[1] * _own_steps(self._depth, self._width, tile) * FLOAT
        self._tops, self._totals, self._scales, self._panel = (own + i * tile.step_bytes for i in range(4))
        self._sums = self._panel + (self._depth.ceil_div(2 * k.lanes) * (2 * k.lanes) + 1) * tile.step_bytes

    def start(self) -> None:
        k, (queries, keys, *_), pitch = self._k, self._arguments.inputs, self._tile.step_bytes
        sides = Side(self._depth, queries.stride[X]), Side(self._count, queries.stride[self._kernel.axis])
        pack_panel(queries, queries.address_at(self._queries), *sides, self._panel, pitch)
        with k.loop(0, self._depth * pitch, k.lanes * FLOAT) as at:
            k.store(self._panel + at, k.load(self._panel + at) * k.broadcast(self._arguments.scalars))
        if self._kernel.rounds:
            pair_steps(k, self._panel, self._depth, pitch)
        with k.repeat(0, self._width * pitch, k.lanes * FLOAT) as at:
            k.store(self._sums + at, k.constant(0))
        # A score of minus infinity then has no weight, even if all are.
        self._keep(self._tops, [k.constant(-LARGEST_FLOAT32)] * self._tile.vectors)
        # The sum over no keys is zero, not zero by zero.
        total = k.select(keys.hi[self._kernel.axis] > 0, k.constant(0), k.constant(1))
        self._keep(self._totals, [total] * self._tile.vectors)

    def attend(self, first: Int, count: Int, keys: Matrix, values: Matrix, is_redone: Int) -> None:
        k, tile = self._k, self._tile
        self._multiply_keys(keys)
        earlier = tile.load_step(k, self._tops)
        tops = self._find_tops(first, count, earlier)
        totals, fades = self._weigh(first, count, tops), list(map(self._power.loaded(k), earlier, tops))
        with k.when(is_redone, totals):
            scales = tile.load_step(k, self._scales)
            totals[:] = map(Float.__mul__, totals, scales)
            with k.repeat(0, count) as key:
                weights = self._vector(self._scores[0], key, 0)
                self._keep(weights, list(map(Float.__mul__, tile.load_step(k, weights), scales)))
        self._keep(self._tops, tops)
        self._keep(
            self._totals, list(map(Float.plus_product, totals, tile.load_step(k, self._totals), fades))
        )
        self._add_values(values, count, fades)

    def _multiply_keys(self, keys: Matrix) -> None:
        with self._products(keys, self._panel) as (row, sums):
            for index, vector in enumerate(sums):
                self._k.store(self._vector(self._scores[0], row, index), vector)

    def _add_values(self, values: Matrix, count: Int, fades: list[Float]) -> None:
        if self._kernel.rounds:
            pair_steps(self._k, self._scores[0], count, self._tile.step_bytes, small=True)
        with self._products(values, self._scores[0]) as (row, sums):
            self._add_to_sums(row, sums, fades)

    def _add_to_sums(self, row: Int, sums: list[Float], fades: list[Float]) -> None:
        for index, vector in enumerate(sums):
            address = self._vector(self._sums, row, index)
            self._k.store(address, vector.plus_product(self._k.load(address), fades[index % len(fades)]))

    def finish(self) -> None:
        k, output, lanes = self._k, self._arguments.output, self._k.lanes
        start, pitch = output.address_at(self._queries), output.stride[self._kernel.axis]
        with k.repeat(0, self._count, lanes) as query, k.repeat(0, self._width, lanes) as column:
            total, square = k.load(self._totals + query * FLOAT), self._sums + query * FLOAT
            sums = [k.load(self._vector(square, column + i, 0)) for i in range(lanes)]
            results = list(map(self._quotient.loaded(k), sums, [total] * lanes))
            for i, vector in enumerate(transpose(results)):
                with k.when(query + i < self._count):
                    output.store(
                        start + ((query + i) * pitch + column * output.item), vector, self._width - column
                    )

    def find_overflows(self) -> Int:
        """Whether there are any. Other queries get a scale of 1, so that no result depends on its group."""
        k, largest = self._k, [self._k.constant(0).bits()] * self._tile.vectors
        with k.loop(0, self._width, 1, largest) as row:
            sums = self._tile.load_step(k, self._vector(self._sums, row, 0))
            largest[:] = [largest_bits(bits, [vector]) for bits, vector in zip(largest, sums, strict=True)]
        lanes, count = k.integers(range(k.lanes), "i32"), self._count.resized("i32")
        wrong = [
            (bits > k.constant(LARGEST_FLOAT32).bits()) & (lanes < count - v * k.lanes)
            for v, bits in enumerate(largest)
        ]
        length = self._arguments.inputs[1].hi[self._kernel.axis].to_float()
        scale = (length.like(0.5) / length).splat(k.lanes)
        self._keep(self._scales, [k.select(each, scale, k.constant(1)) for each in wrong])
        return reduce(Int.__or__, wrong).any()

    def _find_tops(self, first: Int, count: Int, earlier: list[Float]) -> list[Float]:
        """Turns the products into scores. One that is NaN may be missed here, but then its weight is NaN."""
        k, tops = self._k, list(earlier)
        for view, block in zip(self._arguments.inputs[3:], self._scores[1:], strict=True):
            sides = Side(count, view.stride[X]), Side(self._count, view.stride[self._kernel.axis])
            pack_panel(
                view, view.address_at(self._queries | {X: first}), *sides, block, self._tile.step_bytes
            )
        score = self._score.loaded(k)
        with k.repeat(0, count, 1, tops) as key:
            for v, top in enumerate(tops):
                value = score(*(k.load(self._vector(block, key, v)) for block in self._scores))
                if self._kernel.score.operations:
                    k.store(self._vector(self._scores[0], key, v), value)
                tops[v] = k.isa.at_least(k, top, value)
        return tops

    def _weigh(self, first: Int, count: Int, tops: list[Float]) -> list[Float]:
        """Turns the scores into weights, and returns their sums."""
        k, power, totals = self._k, self._power.loaded(self._k), [self._k.constant(0)] * len(tops)
        shares_copies, (_, keys, values, *_) = self._kernel.shares_copies, self._arguments.inputs
        wanted = [
            (
                view.address_at(self._batch | {self._kernel.axis: first + ahead}),
                view.stride[self._kernel.axis],
            )
            for view, ahead in ((values, KEYS * shares_copies), (keys, KEYS))
        ]

        def prefetch(key: Int) -> None:
            """Heads lie side by side, so their rows are too far apart for the hardware to follow."""
            for (start, stride), line in product(wanted, range(self._kernel.lines)):
                k.prefetch(start + key * stride + line * CACHE_LINE, level=2)

        if shares_copies:
            # The first blocks of a group take turns.
            with k.loop(self._place >> 1, (self._place + self._tile.columns >> 1).at_most(KEYS)) as key:
                prefetch(key)
        with k.repeat(0, count, 1, totals) as key:
            if not shares_copies:
                prefetch(key)
            for v, top in enumerate(tops):
                address = self._vector(self._scores[0], key, v)
                weight = power(k.load(address), top)
                k.store(address, weight)
                totals[v] += weight
        return totals

    @contextmanager
    def _products(self, matrix: Matrix, panel: Pointer) -> Iterator[tuple[Int, list[Float]]]:
        """Loops over tiles of a matrix times a panel. The last tile repeats the last row."""
        k, tile, (start, rows, words) = self._k, self._tile, matrix
        with k.repeat(0, rows.length, tile.rows) as row:
            sources = [start + (row + i).at_most(rows.length - 1) * rows.stride for i in range(tile.rows)]
            sums = [k.constant(0)] * tile.sum_count
            tile.accumulate_strided(k, sums, sources, *words, panel)
            yield row, sums

    def _keep(self, step: Pointer, vectors: list[Float]) -> None:
        for v, vector in enumerate(vectors):
            self._k.store(self._vector(step, 0, v), vector)

    def _vector(self, block: Pointer, row: Int | int, index: int) -> Pointer:
        return block + row * self._tile.step_bytes + index * self._k.lanes * FLOAT
