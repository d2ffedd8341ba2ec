"""The loops of a matrix product of two tensors. Panels of the second are packed as they are needed."""

from dataclasses import dataclass
from itertools import product
from typing import ClassVar

from upfold.backends.axes import AXES, X
from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.codegen.records import Number, Record
from upfold.backends.cpu.kernels.arithmetic import Arithmetic
from upfold.backends.cpu.kernels.dot import DotTile
from upfold.backends.cpu.kernels.kernel import Arguments, Kernel, View
from upfold.backends.cpu.kernels.panels import Matrix, Side, panel_bytes
from upfold.backends.cpu.llvm.emitter import FLOAT
from upfold.backends.cpu.llvm.values import Float, Int, Pointer

PANEL_WORDS = 256  # at most: float sums stay short, and adding them to the output costs little
SPARE_PITCH = 16 * FLOAT  # holds a word of every row of a tile


class BlockRecord(Record):
    """The part of the second input that is packed at a time."""

    depth = Number()  # in words
    panels = Number()


@dataclass(frozen=True)
class TensorProduct(Kernel):
    """Both inputs may have any strides."""

    arithmetic: ClassVar[Arithmetic]

    tile: DotTile  # of whole vectors, and not folded
    rows: int  # the axis before X, along which the second input has its depth

    @property
    def step_bytes(self) -> int:
        """Of a packed panel, for each word."""
        return self.tile.step_bytes

    def workspace(self, words: int, panels: int) -> int:
        lanes = self.tile.lanes
        return panels * panel_bytes(words, self.tile.step_bytes, lanes) + panel_bytes(
            PANEL_WORDS, SPARE_PITCH, lanes
        )

    def pack(self, b: View, columns: Matrix, panel: Pointer, spare: Pointer) -> None:
        raise NotImplementedError

    def prepare_rows(self, a: View, rows: Matrix, spare: Pointer) -> None:
        """Once for a tile's rows, before the `sums` with each panel."""

    def sums(self, a: View, rows: Matrix, panel: Pointer, spare: Pointer) -> list[Float]:
        """Of one tile. Its rows may be copied to `spare`."""
        raise NotImplementedError

    def emit(self, k: Builder, arguments: Arguments) -> None:
        (a, b), output, tile, rows = arguments.inputs, arguments.output, self.tile, self.rows
        block = BlockRecord(k, arguments.record)
        depth, pitch = (
            block.depth * self.arithmetic.per_word,
            (block.depth + (-block.depth & k.lanes - 1) + 1) * self.step_bytes,
        )
        spare = arguments.workspace + block.panels * pitch
        with (
            output.positions([axis for axis in AXES if axis not in (rows, X)]) as batch,
            k.repeat(output.lo[X], output.hi[X], block.panels * tile.columns) as left,
            k.repeat(0, a.hi[X], depth) as first,  # once even without any term
        ):
            terms, right = (
                (a.hi[X] - first).at_most(depth),
                output.hi[X].at_most(left + block.panels * tile.columns),
            )

            def columns_from(column: Int) -> Matrix:
                sides = Side(terms, b.stride[rows]), Side((right - column).at_most(tile.columns), b.stride[X])
                return Matrix(b.address_at(batch | {rows: first, X: column}), *sides)

            with k.repeat(left, right, tile.columns, panel := [arguments.workspace]) as column:
                self.pack(b, columns_from(column), panel[0], spare)
                panel[0] += pitch
            with k.repeat(output.lo[rows], output.hi[rows], tile.rows) as row:
                height, corner = (output.hi[rows] - row).at_most(tile.rows), batch | {rows: row}
                start, target = a.address_at(corner | {X: first}), output.address_at(corner)
                own_rows = Matrix(start, Side(height, a.stride[rows]), Side(terms, a.stride[X]))
                self.prepare_rows(a, own_rows, spare)
                with k.repeat(left, right, tile.columns, panel := [arguments.workspace]) as column:
                    factors = own_rows, columns_from(column)
                    self.add_tile(arguments, factors, panel[0], spare, target + column * FLOAT, first > 0)
                    panel[0] += pitch

    def add_tile(
        self,
        arguments: Arguments,
        factors: tuple[Matrix, Matrix],
        panel: Pointer,
        spare: Pointer,
        corner: Pointer,
        adds: Int,
    ) -> None:
        """Stores the product of some rows and a panel, or `adds` it to what is there."""
        k, tile, ((_, rows, _), (_, _, columns)) = arguments.output.k, self.tile, factors
        sums = self.sums(arguments.source, factors[0], panel, spare)
        results = Side(rows.length, arguments.output.stride[self.rows])
        is_whole = rows.length.equals(tile.rows) & columns.length.equals(tile.columns)
        with k.when(is_whole):
            self._store(k, sums, adds, corner, results, None)
        with k.when(~is_whole):
            self._store(k, sums, adds, corner, results, columns.length)

    def _store(
        self, k: Builder, sums: list[Float], adds: Int, corner: Pointer, rows: Side, width: Int | None
    ) -> None:
        """Without a `width`, the whole tile."""
        sums, places = list(sums), []
        for i, v in product(range(self.tile.rows), range(self.tile.vectors)):
            count = None if width is None else k.select(rows.length > i, width - v * k.lanes, k.integer(0))
            places.append((corner + rows.stride * i + v * k.lanes * FLOAT, count))
        with k.when(adds, sums):
            sums[:] = [
                self.arithmetic.add(k.load(*at), total) for at, total in zip(places, sums, strict=True)
            ]
        for (address, count), total in zip(places, sums, strict=True):
            k.store(address, total, count)
