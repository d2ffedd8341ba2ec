"""Attention's two products on a matrix unit, from the bfloat16 parts of their operands.

Blocks of queries, keys or values that hold a huge number, or one that is not finite, take plain products.
"""

from dataclasses import dataclass
from typing import ClassVar, Generic, NamedTuple

from upfold.backends.axes import X
from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.kernels.attention import KEYS, Attend, Matrix, N, QueryBlock
from upfold.backends.cpu.kernels.dot import DotTile
from upfold.backends.cpu.kernels.kernel import Arguments, View
from upfold.backends.cpu.kernels.matrix_block import Matrices, MatrixBlock
from upfold.backends.cpu.kernels.panels import pack_panel
from upfold.backends.cpu.kernels.split import split_pair
from upfold.backends.cpu.llvm.emitter import FLOAT
from upfold.backends.cpu.llvm.values import Float, Int, Pointer

# Beside operands below this, a low part that is subnormal, and so counts as zero, does not change a score.
_HUGE_BITS = (127 + 40) << 23
_PART_BYTES = 2


class _Copy(NamedTuple):
    """The rows of a product: for each step and part, a plane with a vector for each of `rows`."""

    start: Pointer
    rows: Int
    parts: int


class _Places(Generic[N]):
    """Offsets in the workspace."""

    def __init__(self, kernel: "MatrixAttend", depth: N, width: N) -> None:
        step, (score_parts, sum_parts) = 2 * kernel.tile.lanes, kernel.parts
        self.depth: N = depth + (step - 1) & -step
        self.width: N = width + (step - 1) & -step
        # The parts of keys and values, and those of a block of queries, follow their largest sizes.
        self.query_bytes: N = self.depth * (score_parts * _PART_BYTES) + FLOAT
        self.largest: N = kernel.copies_at(depth, width)
        self.keys: N = self.largest + kernel.tile.lanes * FLOAT
        self.values: N = self.keys + self.depth * (KEYS * score_parts * _PART_BYTES)
        self.weights: N = self.values + self.width * (KEYS * sum_parts * _PART_BYTES)
        self.queries: N = self.weights + KEYS * kernel.tile.step_bytes
        self.spare: N = self.queries + self.query_bytes * kernel.group
        self.end: N = self.spare + (self.depth + self.width) * ((KEYS + 1) * FLOAT)


@dataclass(frozen=True)
class MatrixAttend(Attend):
    """Its tile is for the plain products."""

    uses_matrices: ClassVar[bool] = True

    parts: tuple[int, int]  # of each operand: for the scores, and for the weighted sums

    @property
    def shares_copies(self) -> bool:
        return True

    @property
    def block_type(self) -> type[QueryBlock]:
        return _MatrixQueries

    def workspace(self, depth: int, width: int) -> int:
        return _Places(self, depth, width).end

    def emit(self, k: Builder, arguments: Arguments) -> None:
        with k.isa.using_matrices(k):
            super().emit(k, arguments)

    def copies(self, space: Pointer, places: _Places[Int]) -> tuple[_Copy, _Copy]:
        """Of the keys, and of the values transposed."""
        keys = _Copy(space + places.keys, places.depth.like(KEYS), self.parts[0])
        return keys, _Copy(space + places.values, places.width, self.parts[1])

    def _operands(
        self, k: Builder, arguments: Arguments, first: dict[int, Int], count: Int
    ) -> tuple[Matrix, Matrix]:
        keys, values = super()._operands(k, arguments, first, count)
        places, space = _Places(self, arguments.source.hi[X], arguments.output.hi[X]), arguments.workspace
        (key_copy, value_copy), spare = self.copies(space, places), space + places.spare
        largest = _split_rows(arguments.inputs[1], keys, spare, key_copy)
        largest = largest.at_least(_split_rows(arguments.inputs[2], values, spare, value_copy))
        k.store(space + places.largest, largest)
        return keys, values


def _split_rows(view: View, matrix: Matrix, spare: Pointer, copy: _Copy) -> Int:
    """Returns the bits of the largest sizes."""
    k, (start, rows, terms), vector = view.k, matrix, view.k.lanes * FLOAT
    pitch, largest = terms.length.ceil_div(2 * k.lanes) * (2 * vector), [k.constant(0).bits()]
    pack_panel(view, start, rows, terms, spare, pitch)
    with k.repeat(0, terms.length.ceil_div(2 * k.lanes), 1, largest) as step:
        at, left = spare + step * (2 * vector), terms.length - step * (2 * k.lanes)
        with k.repeat(0, rows.length, 1, largest) as row:
            first, second = pair = [
                k.load(at + (row * pitch + i * vector), left - i * k.lanes) for i in range(2)
            ]
            largest[0] = _largest(largest[0], pair)
            for part, words in enumerate(split_pair(first, second, copy.parts)):
                k.store(copy.start + ((step * copy.parts + part) * copy.rows + row) * vector, words)
    return largest[0]


def _largest(bits: Int, values: list[Float]) -> Int:
    """As bits, a NaN is larger than any number."""
    for value in values:
        bits = bits.at_least(value.bits() & 0x7FFFFFFF)
    return bits


class _MatrixQueries(QueryBlock):
    def __init__(
        self,
        kernel: MatrixAttend,
        tile: DotTile,
        arguments: Arguments,
        batch: dict[int, Int],
        place: tuple[Int, Int],
        count: Int,
    ) -> None:
        super().__init__(kernel, tile, arguments, batch, place, count)
        self._space, self._places = arguments.workspace, _Places(kernel, self._depth, self._width)
        self._keys, self._values = kernel.copies(self._space, self._places)
        self._largest = self._space + (self._places.queries + place[1] * self._places.query_bytes)
        self._query_parts = self._largest + tile.step_bytes

    def start(self) -> None:
        super().start()
        k, largest = self._k, [self._k.constant(0).bits()]
        with k.repeat(0, self._depth, 1, largest) as term:
            largest[0] = _largest(largest[0], self._tile.load_step(k, self._vector(self._panel, term, 0)))
        k.store(self._largest, largest[0])
        self._split_panel(self._panel, self._depth, self._query_parts, self._keys.parts)

    def _is_huge(self) -> Int:
        own, shared = (self._k.load(at).bits() for at in (self._largest, self._space + self._places.largest))
        return (own.at_least(shared) > _HUGE_BITS).any()

    def _multiply_keys(self, keys: Matrix) -> None:
        k, is_huge = self._k, self._is_huge()
        with k.when(is_huge):
            super()._multiply_keys(keys)
        with k.when(~is_huge):
            self._multiply(keys, self._keys, self._query_parts, self._scores[0])

    def _add_values(self, values: Matrix, count: Int, fades: list[Float]) -> None:
        k, is_huge = self._k, self._is_huge()
        with k.when(is_huge):
            super()._add_values(values, count, fades)
        with k.when(~is_huge):
            weights, products = self._space + self._places.weights, self._space + self._places.spare
            self._split_panel(self._scores[0], count, weights, self._values.parts)
            self._multiply(values, self._values, weights, products)
            with k.repeat(0, self._width) as row:
                self._add_to_sums(row, self._tile.load_step(k, self._vector(products, row, 0)), fades)

    def _split_panel(self, panel: Pointer, terms: Int, copy: Pointer, parts: int) -> None:
        """Makes a panel the columns of a product."""
        k, steps = self._k, terms.ceil_div(2 * self._k.lanes)
        with k.loop(terms, steps * (2 * k.lanes)) as term:
            self._keep(self._vector(panel, term, 0), [k.constant(0)] * self._tile.vectors)
        with k.repeat(0, steps) as step, k.repeat(0, k.lanes) as word:
            source = self._vector(panel, step * (2 * k.lanes) + word, 0)
            target = self._vector(copy, step * (parts * k.lanes) + word, 0)
            for v in range(self._tile.vectors):
                first, second = (k.load(self._vector(source, term, v)) for term in (0, k.lanes))
                for part, words in enumerate(split_pair(first, second, parts)):
                    k.store(self._vector(target, part * k.lanes, v), words)

    def _multiply(self, matrix: Matrix, copy: _Copy, columns: Pointer, results: Pointer) -> None:
        k, pitch, vector = self._k, self._tile.step_bytes, self._k.lanes * FLOAT
        block = MatrixBlock(k, 2, self._tile.vectors)
        with k.repeat(0, matrix.rows.length, 2 * k.lanes) as row:
            block.clear()
            with k.repeat(0, matrix.words.length.ceil_div(2 * k.lanes)) as step:
                planes = [step * copy.parts + part for part in range(copy.parts)]
                rows = [copy.start + (plane * copy.rows + row) * vector for plane in planes]
                block.add(
                    [Matrices(start, vector, k.lanes * vector) for start in rows],
                    [Matrices(columns + plane * (k.lanes * pitch), pitch, vector) for plane in planes],
                )
            block.store(results + row * pitch, pitch)
