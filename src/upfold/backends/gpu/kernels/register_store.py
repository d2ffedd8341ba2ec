"""A product's sums go straight from the tensor cores' registers to the output.

A lane has two of every eight columns. The weights are packed in such an order that those are runs of
neighbouring channels, and that four lanes together store whole sectors.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product

from upfold.backends.gpu.codegen.values import Term, Value
from upfold.backends.gpu.kernels.matrix import QUAD
from upfold.backends.gpu.kernels.microkernels import MMA_ROWS, Fragments
from upfold.backends.gpu.kernels.product_store import BATCH, Columns, Output, Tile, TileStore

_MOST_EARLY = 16  # biases that a lane loads before its sums are there
_HALF = MMA_ROWS // 2  # between a lane's two rows in a slab


class RegisterStore(TileStore):
    def __init__(self, tile: Tile, fragments: Fragments) -> None:
        super().__init__(tile, tile.matrix.lane_run)
        self._fragments = fragments
        self._starts = range(0, tile.tiling.part[1], QUAD * self._lanes)
        early = self._starts[: _MOST_EARLY // self._lanes]
        self._early = {start: self._run_at(start) for start in early}

    def _write_sums(self) -> None:
        first_row, _, _, slabs = self._fragments
        slab_rows = self.tiling.slab_rows(self.matrix)
        rows = {
            self.source.k.let(first_row + slab * slab_rows + _HALF * half): [
                total for i, total in enumerate(slabs[slab]) if i // 2 % 2 == half
            ]
            for slab, half in product(range(len(slabs)), (0, 1))
        }
        batches = [list(rows)[i : i + BATCH] for i in range(0, len(rows), BATCH)]
        for start in self._starts:
            columns = self._early.get(start) or self._run_at(start)
            self._hold_channels(columns)
            sums: dict[Term, list[Value]] = {r: rows[r][start // QUAD :][: self._lanes] for r in rows}
            for batch in batches:
                self._store([self._output(row, columns) for row in batch], partial(self._biased, sums))

    @contextmanager
    def _each_output(self) -> Iterator[Output]:
        k, starts = self.source.k, self._starts
        with (
            k.loop(0, self.tiling.rows, self.tiling.slab_rows(self.matrix)) as slab,
            k.loop(0, MMA_ROWS, _HALF) as half,
            k.loop(0, starts.stop, starts.step) as start,
        ):
            self._hold_channels(columns := self._run_at(start))
            yield self._output(k.let(self._fragments.first_row + slab + half), columns)

    def _run_at(self, start: Term) -> Columns:
        return self._columns(self._fragments.first_column + self._fragments.in_quad * self._lanes + start)

    def _biased(self, sums: dict[Term, list[Value]], output: Output) -> list[Value]:
        return self._with_bias(sums[output.row], output.columns)
