"""A product's sums go through local memory, so that any layout of them gives whole lines of the output."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, reduce
from math import gcd

from upfold.backends.gpu.codegen.memory import ACCESS_BYTES, Memory
from upfold.backends.gpu.codegen.values import Term, Value, at_most
from upfold.backends.gpu.kernels.microkernels import Microkernel
from upfold.backends.gpu.kernels.product_store import BATCH, Columns, Output, Tile, TileStore
from upfold.backends.gpu.kernels.sharing import of_peer
from upfold.support.integers import ceil_div

_MOST_LANES = 8  # 16 bytes of float16; more bytes at once would only take registers


class LocalStore(TileStore):
    """Neighbouring work-items take what lies together in the output. A tile must have one for each column.

    It may use `room` words of `memory`. `share` is this work-group's of the depth.
    """

    def __init__(
        self, tile: Tile, microkernel: Microkernel, thread: Value, share: Term, memory: Memory, room: int
    ) -> None:
        k, matrix, tiling = memory.k, tile.matrix, tile.tiling
        most = min(ACCESS_BYTES // tile.finish.output.memory.item, _MOST_LANES)
        super().__init__(tile, 1 if matrix.planar else gcd(matrix.channels, tiling.columns, most))
        self._microkernel = microkernel
        self._sums, self._pitch = replace(memory, dtype=matrix.op.sum_dtype), tiling.sum_pitch(matrix)
        # As many slabs leave the registers at a time as there is room for.
        heights, threads = range(tiling.rows, 0, -tiling.slab_rows(matrix)), tiling.threads(matrix)
        self._rows = next(n for n in heights if tiling.rows % n == 0 and n * self._pitch <= room)
        # Work-groups that share the depth each finish some of the rows.
        self._own_rows = self._rows // matrix.shares
        self._first_own = k.keep(share * self._own_rows)
        inner = min(tiling.columns, matrix.columns) // self._lanes
        inner = gcd(matrix.strides[2], inner, threads) if matrix.planar else inner
        self._row_step = min(threads // inner, self._own_rows)
        outer = threads // (inner * self._row_step) if matrix.planar else 1
        turn, self._row, column = k.split(thread, [max(outer, 2), self._row_step, inner])
        self._busy = outer * self._row_step * inner == threads or turn < outer
        self._column, self._column_step = k.let(column + turn * inner * matrix.planar), outer * inner
        # Loaded before the sums are there, so that nothing waits for them.
        self._own = None if matrix.planar else self._columns(self._column * self._lanes)

    def _write_sums(self) -> None:
        k, slab = self.source.k, self.tiling.slab_rows(self.matrix)
        if self._own:
            self._hold_channels(self._own, self._busy)
        for first in range(0, self.tiling.rows, self._rows):
            k.barrier()
            for row in range(0, self._rows, slab):
                self._microkernel.write_slab((first + row) // slab, self._sums.at(row * self._pitch))
            self._barrier()
            with self._outputs(first, BATCH) as outputs:
                self._store(outputs, partial(self._biased, first))
        if self.matrix.shares > 1:
            self._barrier()  # local memory ends with its work-group

    @contextmanager
    def _each_output(self) -> Iterator[Output]:
        with self.source.k.loop(0, self.tiling.rows, self._rows) as first, self._outputs(first, 1) as outputs:
            yield outputs[0]

    def _biased(self, first_row: int, output: Output) -> list[Value]:
        load = partial(self._summed, self._sums.at((output.row - first_row) * self._pitch))
        return self._with_bias(load(output.columns.first, self._lanes), output.columns, load)

    def _barrier(self) -> None:
        if self.matrix.shares > 1:
            self.source.k.run("light_cluster_barrier")
        else:
            self.source.k.barrier()

    def _summed(self, row: Memory, first: Term, count: int) -> list[Value]:
        """Over the shares of the depth, always in their order."""
        if self.matrix.shares == 1:
            return row.load_run(first, count)
        parts = [of_peer(row, peer).load_run(first, count) for peer in range(self.matrix.shares)]
        kind = "uint" if self.matrix.op.integer else "float"
        return [
            row.k.let(reduce(Value.__add__, (x.to(kind) for x in terms)))
            for terms in zip(*parts, strict=True)
        ]

    @contextmanager
    def _outputs(self, first_row: Term, batch: int) -> Iterator[list[Output]]:
        """Loops over this work-item's, a few at a time, without repeating the epilogue's code for each."""
        k, rows, step = self.source.k, self._own_rows, self._row_step
        with k.when(self._busy):
            if self._own:
                batch = min(batch, ceil_div(rows, step))
                with k.loop(0, rows, step * batch) as start:
                    exact = rows % (step * batch) == 0
                    yield [self._below(first_row, start + i * step, exact, self._own) for i in range(batch)]
                return
            last = min(self.tiling.columns, self.matrix.columns)
            with (
                k.loop(0, rows, step) as start,
                k.loop(self._column, last, self._column_step, batch) as column,
            ):
                yield [self._below(first_row, start, rows % step == 0, self._columns(column))]

    def _below(self, first_row: Term, start: Term, is_own: bool, columns: Columns) -> Output:
        k = self.source.k
        wanted = k.let(self._row + start)
        row = k.let((wanted if is_own else at_most(wanted, self._own_rows - 1)) + self._first_own + first_row)
        return self._output(row, columns, is_own or wanted < self._own_rows)
