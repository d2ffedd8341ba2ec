"""The register tile of a matrix unit."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.llvm.emitter import FLOAT
from upfold.backends.cpu.llvm.values import Int, Pointer

# The first registers of each operand. Those before them hold sums.
_ROWS, _COLUMNS = 4, 6
# For each number of parts. Each product keeps one operand of the one before.
_PRODUCTS = {1: [(0, 0)], 2: [(1, 0), (0, 0), (0, 1)], 3: [(2, 0), (1, 0), (1, 1), (0, 1), (0, 2), (0, 0)]}


class Matrices(NamedTuple):
    """One operand: a matrix in memory, and perhaps a second that lies `apart` bytes on."""

    start: Pointer
    pitch: Int | int
    apart: Int | int
    passing: bool = False


class MatrixBlock:
    """Sums for `halves * lanes` rows and `vectors` vectors of columns. Both counts are 1 or 2."""

    def __init__(self, k: Builder, halves: int, vectors: int) -> None:
        self._k, self._places = k, list(product(range(halves), range(vectors)))

    def clear(self) -> None:
        for half, v in self._places:
            self._k.isa.clear_matrix(self._k, 2 * half + v)

    def store(self, start: Pointer, pitch: int) -> None:
        k = self._k
        for half, v in self._places:
            k.isa.store_matrix(
                k, 2 * half + v, start + (half * pitch + v * FLOAT) * k.lanes, k.integer(pitch)
            )

    def add(self, rows: Sequence[Matrices], columns: Sequence[Matrices], integer: bool = False) -> None:
        """Each operand is a sum of ever smaller parts. Products too small to count are left out."""
        k, held = self._k, dict[int, Matrices]()
        for i, j in _PRODUCTS[len(rows)]:
            a, b = rows[i], columns[j]
            # These registers are not renamed, so each load should come long after its register's last use.
            keeps_rows = held.get(_ROWS) is a
            for half, v in sorted(self._places, key=lambda place: place[keeps_rows]):
                for register, operand in ((_ROWS + half, a), (_COLUMNS + v, b)):
                    if held.get(register) is not operand:
                        held[register] = operand
                        start = operand.start + operand.apart if register % 2 else operand.start
                        k.isa.load_matrix(k, register, start, k.integer(operand.pitch), operand.passing)
                k.isa.add_matrix_product(k, 2 * half + v, _ROWS + half, _COLUMNS + v, integer)
