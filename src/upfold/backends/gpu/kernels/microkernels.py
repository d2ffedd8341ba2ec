"""What multiplies the tiles in local memory: plain multiply-adds, or tensor cores by warps or warp groups.

A step's inputs lie as `[row][unit]` and its weights as `[unit][tap in run][...]`, in units of 16 bytes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from upfold.backends.gpu.codegen.builder import Builder
from upfold.backends.gpu.codegen.memory import ACCESS_BYTES, WORD, Memory
from upfold.backends.gpu.codegen.values import Term, Value, as_value, call, multiply_add, number, vector
from upfold.backends.gpu.dialects import GroupProduct
from upfold.backends.gpu.kernels.matrix import Matrix
from upfold.support.integers import ceil_div

UNIT_WORDS = ACCESS_BYTES // WORD
WARP, WARPGROUP = 32, 128
_BANK_UNITS = 8  # in one turn through the banks of local memory
# The sums of one instruction of the tensor cores.
MMA_ROWS, MMA_COLUMNS, WARPGROUP_ROWS = 16, 8, 64
_ONES = vector("uint", [Value("0x01010101u")] * 2)


@dataclass(frozen=True)
class Tiling:
    """A work-group makes `rows` x `columns` sums, and each work-item, warp or warp group a `part`."""

    rows: int
    columns: int
    part: tuple[int, int]
    units: int  # of depth in a step
    stages: int = 2  # steps that local memory holds
    warpgroups: bool = False  # whether a part belongs to four warps, which multiply in the background
    # Whether those take the columns as their 64 rows. For 64 columns that reads less of local memory.
    turned: bool = False

    def __str__(self) -> str:
        return f"tile {self.rows}x{self.columns}"

    @property
    def parts(self) -> tuple[int, int]:
        return self.rows // self.part[0], self.columns // self.part[1]

    def threads(self, matrix: Matrix) -> int:
        in_part = WARPGROUP if self.warpgroups else WARP if matrix.for_tensor_cores else 1
        return self.parts[0] * self.parts[1] * in_part

    def sums(self, matrix: Matrix) -> int:
        """The registers that a work-item needs for them."""
        return self.rows * self.columns // self.threads(matrix) * (1 + matrix.sums_in_pieces)

    def staged(self, matrix: Matrix) -> float:
        """The registers in which a work-item holds the next step's inputs."""
        return matrix.loads and max(matrix.loads, 4) * self.rows * self.units / self.threads(matrix)

    def held_stages(self, matrix: Matrix) -> int:
        return min(self.stages, max(ceil_div(matrix.most_units, self.units), 1))

    def weight_words(self, matrix: Matrix) -> int:
        return self.units * matrix.lines * self.columns * UNIT_WORDS

    def input_at(self, row: Term, unit: Term) -> Term:
        """In words. Units change places within their row, so that one of any eight rows is in each bank.

        Padding would do that too, but a copy to local memory slows down unless it keeps to whole lines.
        """
        turn = as_value(row) // (_BANK_UNITS // self.units) % self.units
        return (row * self.units + (as_value(unit) ^ turn)) * UNIT_WORDS

    def input_words(self, matrix: Matrix) -> int:
        return ceil_div(self.rows + matrix.halo, _BANK_UNITS) * _BANK_UNITS * self.units * UNIT_WORDS

    def stage_words(self, matrix: Matrix) -> int:
        return self.input_words(matrix) + self.weight_words(matrix)

    def slab_rows(self, matrix: Matrix) -> int:
        """The sums leave the registers in slabs of neighbouring rows, of which every part has a share."""
        if self.turned:
            return self.rows
        return self.parts[0] * (
            WARPGROUP_ROWS if self.warpgroups else MMA_ROWS if matrix.for_tensor_cores else 1
        )

    def sum_pitch(self, matrix: Matrix) -> int:
        """Words in a row of sums. The padding avoids bank conflicts, and holds the row's total."""
        if matrix.for_tensor_cores and not self.turned:
            return self.columns + (8 if self.columns % 16 == 0 else 16)
        return self.columns + (4 if self.columns % 8 == 0 else 8)


class Fragments(NamedTuple):
    """The sums that a lane of the tensor cores has in each slab. They lie as `lane_places` says."""

    first_row: Term  # the lane's own
    first_column: Term  # the warp's
    in_quad: Term  # its place among the four lanes that share its rows
    slabs: list[list[Value]]


def _input_below(tiling: Tiling, row: Term, below: int, unit: Term) -> Term:
    """For `row + below`, in a form that lets the compiler share the work among many values of `below`."""
    near = below % _BANK_UNITS
    return tiling.input_at(row + near, unit) + (below - near) * tiling.units * UNIT_WORDS


class MultiplyAdds:
    """A work-item's rows lie a slab apart, and its columns come in fours."""

    def __init__(self, k: Builder, matrix: Matrix, tiling: Tiling, thread: Value) -> None:
        self._k, self._matrix, self._tiling = k, matrix, tiling
        down, across = tiling.parts
        # Local memory serves a vector fastest if one of each two nearest work-items wants the same.
        pair = 2 if across > 1 and down % 2 == 0 else 1
        row, column, odd = k.split(thread, [max(down // pair, 2), across, pair])
        self._row, self._column = k.keep(row * pair + odd), k.keep(column * 4)
        self._starts = range(0, tiling.columns, 4 * across)
        zero = as_value(0).to("int") if matrix.op.integer else number(0)
        self.sums = [k.variable(zero) for _ in range(tiling.part[0] * tiling.part[1])]

    def add_step(self, stage: Memory) -> None:
        k, matrix, tiling = self._k, self._matrix, self._tiling
        stage = replace(stage, dtype=matrix.dtype)
        weights = stage.at(self._column + tiling.input_words(matrix))
        with k.loop(0, tiling.units, unroll=tiling.units if matrix.run == 1 else 1) as unit:
            for tap in range(matrix.run):
                first = self._row + tap * matrix.gap
                rows = [
                    stage.load(_input_below(tiling, first, row, unit), UNIT_WORDS)
                    for row in range(0, tiling.rows, tiling.parts[0])
                ]
                for word in range(UNIT_WORDS):
                    line = ((unit * matrix.run + tap) * UNIT_WORDS + word) * tiling.columns
                    taps = [w for start in self._starts for w in weights.load(line + start, 4)]
                    self._add_products([row[word] for row in rows], taps)

    def _add_products(self, inputs: list[Value], weights: list[Value]) -> None:
        for total, (a, (index, b)) in zip(self.sums, product(inputs, enumerate(weights)), strict=True):
            if self._starts[index // 4] + index % 4 < self._matrix.columns:
                self._k.set(total, multiply_add(a, b, total))

    def write_slab(self, slab: int, memory: Memory) -> None:
        first = self._row * self._tiling.sum_pitch(self._matrix) + self._column
        for index, start in enumerate(self._starts, slab * len(self._starts)):
            memory.store(first + start, self.sums[4 * index : 4 * index + 4])


class TensorCores:
    """With `totals`, it also sums each row's inputs, and writes that after the row's columns."""

    def __init__(self, k: Builder, matrix: Matrix, tiling: Tiling, thread: Value, totals: bool) -> None:
        self._k, self._matrix, self._tiling = k, matrix, tiling
        row, column, self._lane = k.split(thread, [2, tiling.parts[1], WARP])
        self._row, self._column = k.keep(row * MMA_ROWS), k.keep(column * tiling.part[1])
        self._across = tiling.part[1] // MMA_COLUMNS
        zeros = vector("int" if matrix.op.integer else "float", [Value("0")] * 4)
        self._fragments = [
            [k.variable(zeros) for _ in range(self._across + totals)]
            for _ in range(tiling.part[0] // MMA_ROWS)
        ]
        self.sums = [fragment for row in self._fragments for fragment in row]

    def add_step(self, stage: Memory) -> None:
        k, matrix, tiling, lane = self._k, self._matrix, self._tiling, as_value(self._lane)
        # Each lane names one row of one of the 8 x 16-byte fragments.
        column = self._column + (lane & 7) + (lane >> 4) * MMA_COLUMNS
        column += (lane >> 3 & 1) * (matrix.lines * tiling.columns)
        weights = stage.at(column * UNIT_WORDS + tiling.input_words(matrix))
        for unit, tap in product(range(0, tiling.units, 2), range(matrix.run)):
            line = unit * matrix.lines + tap * (1 + matrix.split)
            taps, *rests = (self._weights(weights, line + i) for i in range(1 + matrix.split))
            inputs = stage.at(tiling.input_at(self._row + (lane & 15) + tap * matrix.gap, (lane >> 4) + unit))
            for slab, sums in enumerate(self._fragments):
                rows = self._load(4, inputs, slab * tiling.slab_rows(matrix) * tiling.units)
                self._add_products(matrix.dtype, sums, rows, [*taps, _ONES])
                for rest in rests:
                    self._add_products("bf16", sums, k.let(call("remainders", "uint4", rows)), rest)

    def _weights(self, weights: Memory, line: int) -> list[Value]:
        fragments: list[Value] = []
        for index in range(0, self._across, 2):
            start = line * self._tiling.columns + index * MMA_COLUMNS
            if index + 1 == self._across:
                return [*fragments, self._load(2, weights, start)]
            both = self._load(4, weights, start)
            fragments += [vector("uint", [both.lane(i), both.lane(i + 1)]) for i in (0, 2)]
        return fragments

    def _add_products(self, dtype: str, sums: list[Value], rows: Value, weights: list[Value]) -> None:
        for total, weight in zip(sums, weights, strict=False):
            self._k.set(total, call(f"multiply_{dtype}", total.type, total, rows, weight))

    def _load(self, count: int, memory: Memory, unit: Term) -> Value:
        address = memory.pointer + unit * UNIT_WORDS
        return self._k.let(call(f"load_{count}_fragments", f"uint{count}", address))

    def fragments(self) -> Fragments:
        lane = as_value(self._lane)
        return Fragments(
            self._row + (lane >> 2), self._column, lane & 3, list(map(lanes_of, self._fragments))
        )

    def write_slab(self, slab: int, memory: Memory) -> None:
        k, lane, pitch = self._k, as_value(self._lane), self._tiling.sum_pitch(self._matrix)
        fragments, rows = self._fragments[slab], memory.at(self._row * pitch)
        sums = lanes_of(fragments[: self._across])
        _write_fragments(sums, rows.at(self._column), lane, pitch)
        for totals, half in product(fragments[self._across :], (0, 1)):
            with k.when(as_value((lane & 3) + self._column).equals(0)):
                rows.store(((lane >> 2) + 8 * half) * pitch + self._tiling.columns, [totals.lane(2 * half)])


class Warpgroups:
    """Four warps multiply 64 rows by all columns at a time, straight from local memory, in the background."""

    def __init__(self, k: Builder, matrix: Matrix, tiling: Tiling, thread: Value) -> None:
        height, width = (tiling.part[0],) * 2 if tiling.turned else (WARPGROUP_ROWS, tiling.columns)
        layouts = ("plain", "swizzled") if tiling.turned else ("swizzled", "plain")
        steps = tiling.units, matrix.run * tiling.columns
        self._product = GroupProduct("multiply_tiles", matrix.dtype, width, *layouts, *steps)  # type: ignore[arg-type]
        self._k, self._matrix, self._tiling, self._thread = k, matrix, tiling, thread
        self._row = k.let(call("uniform", "index", thread // WARPGROUP) * height)
        self._slabs = [k.zeros(width // 2) for _ in range(tiling.part[0] // height)]
        self.sums = [total for _, sums in self._slabs for total in sums]
        pin(k, self.sums)

    def start_step(self, memory: Memory, first_word: Term) -> None:
        """`memory` must be aligned to 1,024 bytes: a unit's place in its row follows from its address."""
        k, matrix, tiling = self._k, self._matrix, self._tiling
        first, line = k.let(unit_at(memory) + first_word // UNIT_WORDS), matrix.run * tiling.columns
        k.run("begin_products")
        for unit, tap in product(range(0, tiling.units, 2), range(matrix.run)):
            weights = first + (tiling.input_words(matrix) // UNIT_WORDS + unit * line + tap * tiling.columns)
            for slab, (sums, _) in enumerate(self._slabs):
                row = slab * tiling.slab_rows(matrix) + tap * matrix.gap
                inputs = first + self._row * tiling.units + (row * tiling.units + unit)
                k.start_product(
                    self._product, sums, *((weights, inputs) if tiling.turned else (inputs, weights))
                )
        k.run("end_product_group")

    def finish(self) -> None:
        """Only now may the sums be used."""
        self._k.run("await_product_groups", 0)
        pin(self._k, self.sums)

    def fragments(self) -> Fragments:
        thread = self._thread
        first_row = thread // WARP * MMA_ROWS + (as_value(thread % WARP) >> 2)
        return Fragments(first_row, 0, thread & 3, [sums for _, sums in self._slabs])

    def write_slab(self, slab: int, memory: Memory) -> None:
        thread, pitch = self._thread, self._tiling.sum_pitch(self._matrix)
        lane, sums = as_value(thread % WARP), self._slabs[slab][1]
        if not self._tiling.turned:
            _write_fragments(sums, memory.at(thread // WARP * (MMA_ROWS * pitch)), lane, pitch)
            return
        own = memory.at(self._row * pitch + as_value(thread % WARPGROUP) // WARP * MMA_ROWS)
        for column, row, total in lane_places(lane, sums):
            own.store(row * pitch + column, [total])


def unit_at(memory: Memory) -> Value:
    return call("unit_at", "index", memory.pointer)


def pin(k: Builder, sums: Sequence[Value]) -> None:
    """Sums that warp groups make may be used only before their products begin, or after they have ended."""
    for total in sums:
        k.run("pin", total)


def lane_places(lane: Value, sums: Sequence[Value]) -> list[tuple[Term, Term, Value]]:
    """The row and the column of each sum that a lane has of its warp's 16 rows. They come in pairs."""
    return [
        ((lane >> 2) + i // 2 % 2 * 8, (lane & 3) * 2 + (i // 4 * MMA_COLUMNS + i % 2), total)
        for i, total in enumerate(sums)
    ]


def lanes_of(fragments: Sequence[Value]) -> list[Value]:
    return [fragment.lane(i) for fragment in fragments for i in range(4)]


def _write_fragments(sums: list[Value], memory: Memory, lane: Value, pitch: int) -> None:
    for (row, column, even), odd in zip(lane_places(lane, sums)[::2], sums[1::2], strict=True):
        memory.store(row * pitch + column, [even, odd])


Microkernel = MultiplyAdds | TensorCores | Warpgroups
