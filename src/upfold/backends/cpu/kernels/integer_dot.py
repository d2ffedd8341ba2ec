"""An exact matrix product of two int16 tensors, on the dot tile: a word holds two neighbouring terms."""

from dataclasses import dataclass

from upfold.backends.axes import X
from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.kernels.arithmetic import Arithmetic
from upfold.backends.cpu.kernels.kernel import View
from upfold.backends.cpu.kernels.panels import Matrix
from upfold.backends.cpu.kernels.shuffles import transpose
from upfold.backends.cpu.kernels.tensor_product import PANEL_WORDS, TensorProduct
from upfold.backends.cpu.llvm.emitter import FLOAT
from upfold.backends.cpu.llvm.values import Float, Int, Pointer

_TERM = 2  # bytes


@dataclass(frozen=True)
class IntegerProduct(TensorProduct):
    arithmetic = Arithmetic.PAIRS

    def sums(self, a: View, rows: Matrix, panel: Pointer, spare: Pointer) -> list[Float]:
        k, starts, terms = a.k, rows.row_starts(self.tile.rows), rows.words.length
        sources = [_in_words(a, row, terms, spare + i * PANEL_WORDS * FLOAT) for i, row in enumerate(starts)]
        sums = [k.constant(0)] * self.tile.sum_count
        with k.when(terms > 0, sums):
            self.tile.accumulate(k, sums, sources, (k.integer(0), (terms + 1 >> 1) * FLOAT), panel)
        return sums

    def pack(self, b: View, columns: Matrix, panel: Pointer, spare: Pointer) -> None:
        """A last term that has no neighbour gets a zero."""
        k, step = b.k, self.tile.step_bytes
        start, (terms, depth_stride), (width, column_stride) = columns

        def store(word: Int, column: Int, words: Int) -> None:
            if self.arithmetic.widens(k.isa):
                halves = words.split("i16")
                words = halves.shuffle([*range(0, halves.lanes, 2), *range(1, halves.lanes, 2)])
            k.write(panel + (word * step + column * FLOAT), words)

        with k.repeat(0, width, k.lanes) as column:
            source, count, done = start + column * column_stride, width - column, [k.integer(0)]
            # Columns that lie along the depth are turned over in squares of words.
            with k.when(depth_stride.equals(_TERM), done):
                done[0] = terms & -(2 * k.lanes)
                with k.loop(0, done[0], 2 * k.lanes) as term:
                    lines = [(count - 1).at_most(i) * column_stride + term * _TERM for i in range(k.lanes)]
                    for i, words in enumerate(transpose([k.load(source + line) for line in lines])):
                        store((term >> 1) + i, column, words.bits())
            with k.loop(done[0], terms, 2) as term:
                counts = (count, k.select(term + 1 < terms, count, k.integer(0)))
                low, high = (
                    _load_terms(k, source + (term + i) * depth_stride, column_stride, n).resized("i32")
                    for i, n in enumerate(counts)
                )
                store(term >> 1, column, low | high << 16)


def _load_terms(k: Builder, start: Pointer, stride: Int, count: Int) -> Int:
    """Up to a vector of terms, and then zeros."""
    source, near = [start], k.local(k.lanes * _TERM)
    with k.when(~stride.equals(_TERM), source):
        _copy_strided(k, start, stride, count.at_most(k.lanes), near)
        source[0] = near
    return k.load_as(Int, "i16", source[0], count)


def _in_words(a: View, start: Pointer, terms: Int, spare: Pointer) -> Pointer:
    """A row as whole words: where it lies, or else copied to `spare`."""
    k, row, dense = a.k, [start], a.stride[X].equals(_TERM)
    with k.when(~dense, row):
        _copy_strided(k, start, a.stride[X], terms, spare)
        row[0] = spare
    with k.when(dense & (terms & 1).equals(1), row):
        whole = terms & -(2 * k.lanes)
        with k.loop(0, whole * _TERM, k.lanes * FLOAT) as offset:
            k.store(spare + offset, k.load(start + offset))
        with k.repeat(whole, terms, k.lanes) as term:
            k.write(spare + term * _TERM, k.load_as(Int, "i16", start + term * _TERM, terms - term))
        row[0] = spare
    return row[0]


def _copy_strided(k: Builder, start: Pointer, stride: Int, count: Int, target: Pointer) -> None:
    with k.loop(0, count) as index:
        k.write(target + index * _TERM, k.read(Int, "i16", start + index * stride))
