"""A matrix product of two float tensors, whose operands are rounded to bfloat16 as they are copied."""

from dataclasses import dataclass

from upfold.backends.cpu.kernels.arithmetic import Arithmetic
from upfold.backends.cpu.kernels.kernel import View
from upfold.backends.cpu.kernels.panels import Matrix, pack_panel, pair_steps, panel_bytes
from upfold.backends.cpu.kernels.storage import round_to_bfloat16
from upfold.backends.cpu.kernels.tensor_product import PANEL_WORDS, TensorProduct
from upfold.backends.cpu.llvm.emitter import CACHE_LINE, FLOAT
from upfold.backends.cpu.llvm.values import Float, Pointer

_ROW_PITCH = 2 * PANEL_WORDS * FLOAT + CACHE_LINE


@dataclass(frozen=True)
class RoundedProduct(TensorProduct):
    arithmetic = Arithmetic.BFLOAT16

    def workspace(self, words: int, panels: int) -> int:
        """Until it is rounded, a panel takes twice its room."""
        tile = self.tile
        rows = panel_bytes(tile.rows, _ROW_PITCH, tile.lanes)
        return (panels + 1) * panel_bytes(words, tile.step_bytes, tile.lanes) + rows

    def pack(self, b: View, columns: Matrix, panel: Pointer, spare: Pointer) -> None:
        pack_panel(b, *columns, panel, self.tile.step_bytes)
        pair_steps(b.k, panel, columns.rows.length, self.tile.step_bytes)

    def prepare_rows(self, a: View, rows: Matrix, spare: Pointer) -> None:
        k, height, terms = a.k, rows.rows.length, rows.words.length
        pack_panel(a, *rows, spare, _ROW_PITCH)
        with k.repeat(0, height * _ROW_PITCH, _ROW_PITCH) as row:
            with k.loop(0, terms * FLOAT, k.lanes * FLOAT) as at:
                k.store(spare + (row + (at >> 1)), round_to_bfloat16(k, k.load(spare + (row + at))))
            k.write(spare + (row + terms * 2), k.integer(0, "i16"))  # it may end the last word

    def sums(self, a: View, rows: Matrix, panel: Pointer, spare: Pointer) -> list[Float]:
        k, copies = a.k, [spare + i * _ROW_PITCH for i in range(self.tile.rows)]
        sums = [k.constant(0)] * self.tile.sum_count
        self.tile.accumulate_strided(k, sums, copies, rows.words.length + 1 >> 1, k.integer(FLOAT), panel)
        return sums
