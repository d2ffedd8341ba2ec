"""A matrix product of two float tensors on a matrix unit, from the bfloat16 parts of both.

Neither operand can be scaled beforehand, so a low part may be subnormal, and count as zero. That matters only
to a tiny sum, or beside a huge operand, which is therefore made infinite. Such sums are redone plainly.
"""

from dataclasses import dataclass
from functools import reduce
from typing import ClassVar

from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.kernels.arithmetic import Arithmetic
from upfold.backends.cpu.kernels.kernel import Arguments, View
from upfold.backends.cpu.kernels.matrix_parts import SplitRows, multiply_parts, split_panel, split_rows
from upfold.backends.cpu.kernels.panels import Matrix, Side, pack_panel, panel_bytes
from upfold.backends.cpu.kernels.split import any_unusual, is_doubtful
from upfold.backends.cpu.kernels.tensor_product import PANEL_WORDS, TensorProduct
from upfold.backends.cpu.llvm.emitter import FLOAT, Carry
from upfold.backends.cpu.llvm.values import Float, Int, Pointer

# From 2^24 on, a value overflows by this factor. What is lost in a panel's sum then stays under 2^-93.
_OVERFLOW = 2.0**104


def _infinite_if_huge(value: Float) -> Float:
    return value * value.like(_OVERFLOW) * value.like(1 / _OVERFLOW)


@dataclass(frozen=True)
class MatrixUnitProduct(TensorProduct):
    """Its tile is a square of two vectors. The spare room has the rows' parts, and then plain floats."""

    arithmetic = Arithmetic.FLOATS
    uses_matrices: ClassVar[bool] = True

    parts: int

    @property
    def step_bytes(self) -> int:
        return self.tile.step_bytes * max(self.parts, 2) // 2

    @property
    def _block_bytes(self) -> int:
        return panel_bytes(PANEL_WORDS, self.step_bytes, self.tile.lanes)

    def workspace(self, words: int, panels: int) -> int:
        return panels * panel_bytes(words, self.step_bytes, self.tile.lanes) + 2 * self._block_bytes

    def emit(self, k: Builder, arguments: Arguments) -> None:
        with k.isa.using_matrices(k):
            super().emit(k, arguments)

    def pack(self, b: View, columns: Matrix, panel: Pointer, spare: Pointer) -> None:
        pack_panel(b, *columns, spare, self.tile.step_bytes)
        split_panel(b.k, self.tile, spare, columns.rows.length, panel, self.parts, _infinite_if_huge)

    def prepare_rows(self, a: View, rows: Matrix, spare: Pointer) -> None:
        split_rows(a, rows, spare + self._block_bytes, self._copy(a.k, spare), _infinite_if_huge)

    def add_tile(
        self,
        arguments: Arguments,
        factors: tuple[Matrix, Matrix],
        panel: Pointer,
        spare: Pointer,
        corner: Pointer,
        adds: Int,
    ) -> None:
        (a, b), output, tile, ((start, rows, terms), columns) = (
            arguments.inputs,
            arguments.output,
            self.tile,
            factors,
        )
        k, plain = a.k, spare + self._block_bytes
        sums, is_packed = k.local(tile.rows * tile.step_bytes), [k.integer(0, "i1")]
        multiply_parts(k, tile, self._copy(k, spare), panel, (rows.length, terms.length), sums)
        counts = [columns.words.length - v * k.lanes for v in range(tile.vectors)]
        with k.repeat(0, rows.length, 1, is_packed) as row:
            # Lanes past the last column hold anything.
            totals = [
                k.load(sums + row * tile.step_bytes + v * k.lanes * FLOAT, n) for v, n in enumerate(counts)
            ]
            state: Carry = [*totals, *is_packed]
            with k.when(any_unusual(totals), state):
                wrong = list(map(is_doubtful, totals))
                with k.when(reduce(Int.__or__, wrong).any(), state):
                    with k.when(~is_packed[0]):
                        pack_panel(b, *columns, plain, tile.step_bytes)
                    redone = self._plainly(a, start + row * rows.stride, terms, plain)
                    state[:] = [*map(k.select, wrong, redone, totals), k.integer(1, "i1")]
            *totals, is_packed[0] = state
            target = corner + row * output.stride[self.rows]
            for v, (total, count) in enumerate(zip(totals, counts, strict=True)):
                earlier = k.load(target + v * k.lanes * FLOAT, k.select(adds, count, k.integer(0)))
                k.store(target + v * k.lanes * FLOAT, earlier + total, count)

    def _plainly(self, a: View, row: Pointer, terms: Side, panel: Pointer) -> list[Float]:
        k, tile = a.k, self.tile
        totals = [k.constant(0)] * tile.vectors
        with k.loop(0, terms.length, 1, totals) as term:
            value = a.load(row + term * terms.stride, 1).lane(0).splat(k.lanes)
            step = tile.load_step(k, panel + term * tile.step_bytes)
            totals[:] = [total.plus_product(value, b) for total, b in zip(totals, step, strict=True)]
        return totals

    def _copy(self, k: Builder, spare: Pointer) -> SplitRows:
        return SplitRows(spare, k.integer(self.tile.rows), self.parts)
