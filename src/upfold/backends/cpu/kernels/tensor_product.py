"""The loops of a matrix product of two tensors. Panels of the second are packed as they are needed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from upfold.backends.axes import AXES, X
from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.kernels.arithmetic import Arithmetic
from upfold.backends.cpu.kernels.dot import DotTile
from upfold.backends.cpu.kernels.kernel import Arguments, Kernel, View
from upfold.backends.cpu.kernels.panels import Side, panel_bytes
from upfold.backends.cpu.llvm.emitter import FLOAT
from upfold.backends.cpu.llvm.values import Float, Int, Pointer

# In a panel. One of four vectors then takes 32 KiB, which the first cache holds, and float sums stay short.
PANEL_WORDS = 128
SPARE_PITCH = 16 * FLOAT  # holds a word of every row of a tile


@dataclass(frozen=True)
class TensorProduct(Kernel):
    """Both inputs may have any strides."""

    arithmetic: ClassVar[Arithmetic]

    tile: DotTile  # of whole vectors, and not folded
    rows: int  # the axis before X, along which the second input has its depth

    @property
    def workspace(self) -> int:
        return 2 * panel_bytes(PANEL_WORDS, max(self.tile.step_bytes, SPARE_PITCH), self.tile.lanes)

    def pack(self, b: View, start: Pointer, steps: Side, columns: Side, panel: Pointer) -> None:
        raise NotImplementedError

    def sums(
        self, a: View, rows: Sequence[Pointer], terms: Int, height: Int, panel: Pointer, spare: Pointer
    ) -> list[Float]:
        """Of one tile, whose rows past `height` repeat the last. They may be copied to `spare`."""
        raise NotImplementedError

    def emit(self, k: Builder, arguments: Arguments) -> None:
        (a, b), output, tile, rows = arguments.inputs, arguments.output, self.tile, self.rows
        panel, depth = arguments.workspace, PANEL_WORDS * self.arithmetic.per_word
        spare = panel + panel_bytes(PANEL_WORDS, tile.step_bytes, k.lanes)
        with (
            output.positions([axis for axis in AXES if axis not in (rows, X)]) as batch,
            k.repeat(output.lo[X], output.hi[X], tile.columns) as column,
            k.repeat(0, a.hi[X], depth) as first,  # once even without any term
        ):
            terms, width = (a.hi[X] - first).at_most(depth), (output.hi[X] - column).at_most(tile.columns)
            sides = Side(terms, b.stride[rows]), Side(width, b.stride[X])
            self.pack(b, b.address_at(batch | {rows: first, X: column}), *sides, panel)
            with k.repeat(output.lo[rows], output.hi[rows], tile.rows) as row:
                places = [batch | {rows: (row + i).at_most(output.hi[rows] - 1)} for i in range(tile.rows)]
                sources = [a.address_at(place | {X: first}) for place in places]
                sums = self.sums(a, sources, terms, (output.hi[rows] - row).at_most(tile.rows), panel, spare)
                for i, vectors in enumerate(tile.finish(sums)):
                    with k.when(row + i < output.hi[rows]):
                        target = output.address_at(places[i] | {X: column})
                        for v, vector in enumerate(vectors):
                            address, count = target + v * k.lanes * FLOAT, width - v * k.lanes
                            earlier = k.load(address, k.select(first > 0, count, k.integer(0)))
                            k.store(address, self.arithmetic.add(earlier, vector), count)
