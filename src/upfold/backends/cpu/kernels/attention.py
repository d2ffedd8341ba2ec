"""Attention in blocks of keys, with a running softmax.

Lanes hold queries. So the softmax never works across lanes, and keys and values are the dot tile's rows,
which it reads where they lie. Only the queries and the result are transposed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product

from upfold.backends.axes import AXES, X
from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.kernels.dot import DotTile
from upfold.backends.cpu.kernels.formula import Formula
from upfold.backends.cpu.kernels.formulas import bind
from upfold.backends.cpu.kernels.kernel import Arguments, Kernel
from upfold.backends.cpu.kernels.panels import Side, pack_panel, panel_bytes
from upfold.backends.cpu.kernels.shuffles import transpose
from upfold.backends.cpu.llvm.emitter import CACHE_LINE, FLOAT
from upfold.backends.cpu.llvm.values import Float, Int, Pointer
from upfold.ir.composites.statistics import LARGEST_FLOAT32

# In a block. Their weights then stay in the first cache, and rescaling the sums costs a few percent.
KEYS = 96


@dataclass(frozen=True)
class Attend(Kernel):
    """The first scalar scales the queries. Those of the three formulas follow."""

    tile: DotTile
    axis: int  # along which queries and keys follow each other
    lines: int  # of the cache, that are prefetched of each key and value
    score: Formula
    power: Formula  # of a score and the largest so far
    quotient: Formula

    def workspace(self, depth: int, width: int) -> int:
        blocks = (depth, width + self.tile.rows, *[KEYS] * len(self.score.kinds))
        return sum(panel_bytes(steps, self.tile.step_bytes, self.tile.lanes) for steps in blocks)

    def emit(self, k: Builder, arguments: Arguments) -> None:
        output, axis, wide = arguments.output, self.axis, self.tile
        with (
            output.positions([other for other in AXES if other not in (axis, X)]) as batch,
            k.repeat(output.lo[axis], output.hi[axis], wide.columns) as first,
        ):
            count = (output.hi[axis] - first).at_most(wide.columns)
            fills = count > wide.columns - k.lanes
            with k.when(fills):
                _Block(self, wide, arguments, batch, first, count).emit()
            with k.when(~fills), k.repeat(0, count, k.lanes) as at:
                narrow = replace(wide, columns=k.lanes)
                _Block(self, narrow, arguments, batch, first + at, (count - at).at_most(k.lanes)).emit()


class _Block:
    """`count` queries from `first` on, against all keys."""

    def __init__(
        self,
        kernel: Attend,
        tile: DotTile,
        arguments: Arguments,
        batch: dict[int, Int],
        first: Int,
        count: Int,
    ) -> None:
        self._kernel, self._tile, self._arguments = kernel, tile, arguments
        self._k = k = arguments.output.k
        self._batch, self._queries, self._count = batch, batch | {kernel.axis: first}, count
        self._depth, self._width = arguments.source.hi[X], arguments.output.hi[X]
        formulas = (kernel.score, kernel.power, kernel.quotient)
        self._score, self._power, self._quotient = bind(formulas, arguments.scalars + FLOAT)
        block = panel_bytes(KEYS, tile.step_bytes, k.lanes)
        self._scores = [arguments.workspace + i * block for i in range(len(kernel.score.kinds))]
        self._panel = self._scores[-1] + block
        self._sums = self._panel + (self._depth.ceil_div(k.lanes) * k.lanes + 1) * tile.step_bytes

    def emit(self) -> None:
        k, length, vectors = self._k, self._arguments.inputs[1].hi[self._kernel.axis], self._tile.vectors
        self._start()
        # A score of minus infinity then has no weight, even if all are.
        tops = [k.constant(-LARGEST_FLOAT32)] * vectors
        # The sum over no keys is zero, not zero by zero.
        state = tops + [k.select(length > 0, k.constant(0), k.constant(1))] * vectors
        with k.loop(0, length, KEYS, state) as first:
            count = (length - first).at_most(KEYS)
            self._multiply_keys(first, count)
            tops = self._find_tops(first, count, state[:vectors])
            totals, fades = self._weigh(first, count, tops), list(map(self._power.loaded(k), state, tops))
            self._add_values(first, count, fades)
            state[:] = tops + list(map(Float.plus_product, totals, state[vectors:], fades))
        self._finish(state[vectors:])

    def _start(self) -> None:
        k, queries, pitch = self._k, self._arguments.source, self._tile.step_bytes
        sides = Side(self._depth, queries.stride[X]), Side(self._count, queries.stride[self._kernel.axis])
        pack_panel(queries, queries.address_at(self._queries), *sides, self._panel, pitch)
        with k.loop(0, self._depth * pitch, k.lanes * FLOAT) as at:
            k.store(self._panel + at, k.load(self._panel + at) * k.broadcast(self._arguments.scalars))
        with k.repeat(0, self._width * pitch, k.lanes * FLOAT) as at:
            k.store(self._sums + at, k.constant(0))

    def _multiply_keys(self, first: Int, count: Int) -> None:
        keys, axis = self._arguments.inputs[1], self._kernel.axis
        start = keys.address_at(self._batch | {axis: first})
        rows, depth = Side(count, keys.stride[axis]), Side(self._depth, keys.stride[X])
        with self._products(start, rows, depth, self._panel) as (row, sums):
            for index, vector in enumerate(sums):
                self._k.store(self._vector(self._scores[0], row, index), vector)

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
        (_, keys, values, *_), axis = self._arguments.inputs, self._kernel.axis
        wanted = [
            (view.address_at(self._batch | {axis: first + ahead}), view.stride[axis])
            for view, ahead in ((values, 0), (keys, KEYS))
        ]
        with k.repeat(0, count, 1, totals) as key:
            # Heads lie side by side, so their rows are too far apart for the hardware to follow.
            for (start, stride), line in product(wanted, range(self._kernel.lines)):
                k.prefetch(start + key * stride + line * CACHE_LINE, level=2)
            for v, top in enumerate(tops):
                address = self._vector(self._scores[0], key, v)
                weight = power(k.load(address), top)
                k.store(address, weight)
                totals[v] += weight
        return totals

    def _add_values(self, first: Int, count: Int, fades: list[Float]) -> None:
        k, values, axis = self._k, self._arguments.inputs[2], self._kernel.axis
        start = values.address_at(self._batch | {axis: first})
        rows, depth = Side(self._width, values.stride[X]), Side(count, values.stride[axis])
        with self._products(start, rows, depth, self._scores[0]) as (row, sums):
            for index, vector in enumerate(sums):
                address = self._vector(self._sums, row, index)
                k.store(address, vector.plus_product(k.load(address), fades[index % len(fades)]))

    def _finish(self, totals: list[Float]) -> None:
        k, output, lanes = self._k, self._arguments.output, self._k.lanes
        start, pitch = output.address_at(self._queries), output.stride[self._kernel.axis]
        for v, total in enumerate(totals):
            k.store(self._vector(self._scores[0], 0, v), total)
        with k.repeat(0, self._count, lanes) as query, k.repeat(0, self._width, lanes) as column:
            total, square = k.load(self._scores[0] + query * FLOAT), self._sums + query * FLOAT
            sums = [k.load(self._vector(square, column + i, 0)) for i in range(lanes)]
            results = list(map(self._quotient.loaded(k), sums, [total] * lanes))
            for i, vector in enumerate(transpose(results)):
                with k.when(query + i < self._count):
                    k.store(start + ((query + i) * pitch + column * FLOAT), vector, self._width - column)

    @contextmanager
    def _products(
        self, start: Pointer, rows: Side, depth: Side, panel: Pointer
    ) -> Iterator[tuple[Int, list[Float]]]:
        """Loops over tiles of a matrix times a panel. The last tile repeats the last row."""
        k, tile = self._k, self._tile
        with k.repeat(0, rows.length, tile.rows) as row:
            sources = [start + (row + i).at_most(rows.length - 1) * rows.stride for i in range(tile.rows)]
            sums = [k.constant(0)] * tile.sum_count
            tile.accumulate_strided(k, sums, sources, *depth, panel)
            yield row, sums

    def _vector(self, block: Pointer, row: Int | int, index: int) -> Pointer:
        return block + row * self._tile.step_bytes + index * self._k.lanes * FLOAT
