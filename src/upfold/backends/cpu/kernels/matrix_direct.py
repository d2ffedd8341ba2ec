"""Direct convolution on a matrix unit, which reads rows only at even steps: so they are gathered first."""

from dataclasses import dataclass
from typing import ClassVar

from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.kernels.direct import Direct, DirectRecord, Term
from upfold.backends.cpu.kernels.epilogue import Epilogue
from upfold.backends.cpu.llvm.emitter import CACHE_LINE, FLOAT, WORD
from upfold.backends.cpu.llvm.values import Int, Pointer

# The epilogue takes so many pixels at a time, which share its numbers and its operands by channel.
_STORED_ROWS = 4


@dataclass(frozen=True)
class MatrixDirect(Direct):
    """A panel's depth must be padded with zeros to whole vectors of words."""

    uses_matrices: ClassVar[bool] = True

    def rows_bytes(self, words: int) -> int:
        """The workspace beyond `workspace`, for sums of so many words."""
        lanes = self.tile.lanes
        return 2 * lanes * (words + 2 * lanes) * FLOAT + CACHE_LINE

    def _multiply(
        self,
        k: Builder,
        record: DirectRecord,
        epilogue: Epilogue,
        columns: tuple[Int, Int],
        count: Int,
        lists: list[Pointer],
        terms: tuple[Pointer, Int],
    ) -> None:
        tile, height, vector_bytes = self.tile, 2 * k.lanes, k.lanes * FLOAT
        first_panel = record.weights + columns[0] // tile.columns * record.panel_bytes
        free = lists[-1] + (count + tile.rows) * WORD
        rows = free + (-free.to_int() & (CACHE_LINE - 1))
        pitch = (record.panel_bytes // tile.step_bytes - 1) * FLOAT + vector_bytes
        sums = k.local(height * tile.step_bytes)
        with k.isa.using_matrices(k), k.repeat(0, count, height) as first:
            pixels = ((count - first).at_most(height) + (_STORED_ROWS - 1)) & -_STORED_ROWS
            with k.repeat(0, pixels) as row:
                _gather(
                    k,
                    k.load_pointer(lists[0] + (first + row) * WORD),
                    terms,
                    record.depth,
                    rows + row * pitch,
                )
            panel = [first_panel]
            with k.repeat(*columns, tile.columns, panel) as column:
                channel = record.out_channel + column.at_most(record.columns - tile.columns)
                k.isa.multiply_matrices(k, sums, (rows, pitch), panel[0], tile.vectors)
                with k.repeat(0, pixels, _STORED_ROWS) as row:
                    start, entry = sums + row * tile.step_bytes, (first + row) * WORD
                    values = [
                        [
                            k.load(start + (i * tile.step_bytes + v * vector_bytes))
                            for v in range(tile.vectors)
                        ]
                        for i in range(_STORED_ROWS)
                    ]
                    epilogue.store(
                        values,
                        tile.columns,
                        channel,
                        lambda i: [k.load_pointer(addresses + entry + i * WORD) for addresses in lists[1:]],
                    )
                panel[0] += record.panel_bytes


def _gather(k: Builder, pixel: Pointer, terms: tuple[Pointer, Int], words: Int, row: Pointer) -> None:
    """Lays a pixel's runs of inputs end to end. It may write up to a vector more."""
    size, vector_bytes, target = words * FLOAT, k.lanes * FLOAT, [row]
    whole = (size - 1) & -vector_bytes
    with k.loop(0, terms[1], Term.size, target) as at:
        source = pixel + Term(k, terms[0] + at).inputs
        with k.loop(0, whole, vector_bytes) as offset:
            k.store(target[0] + offset, k.load(source + offset))
        k.store(target[0] + whole, k.load(source + whole, (size - whole) // FLOAT))
        target[0] += size
