"""The end of a convolution kernel: from sums in registers, through the formula, to the output."""

from collections.abc import Callable, Sequence

from upfold.backends.cpu.codegen.builder import FLOAT, Builder
from upfold.backends.cpu.codegen.values import Float, Int, Pointer
from upfold.backends.cpu.kernels.formula import Formula
from upfold.backends.cpu.kernels.kernel import NOT_FINITE, Arguments, View

# Past this many operations in all, a tile goes through a loop: unrolled, it would be slow to compile.
_UNROLL_LIMIT = 150


class Epilogue:
    """With `watch`, it also notices sums that are not finite."""

    def __init__(self, k: Builder, arguments: Arguments, formula: Formula, watch: bool) -> None:
        self._k, self._formula, self._scalars = k, formula, arguments.scalars
        # The output, then the formula's other operands: kernels keep a table of addresses for each.
        self.views: list[View] = [arguments.output, *map(arguments.input, range(1, len(formula.broadcast)))]
        self._poison = k.local(k.lanes * FLOAT) if watch else None
        if self._poison is not None:
            k.store(self._poison, k.constant(0))

    def store(
        self,
        pixels: Sequence[Sequence[Float]],
        columns: int,
        offset: Int,
        addresses: Callable[[Int | int], list[Pointer]],
    ) -> None:
        """Stores `columns` channels of each pixel, `offset` bytes past its `addresses` in `views`."""
        k, vector_bytes = self._k, self._k.lanes * FLOAT
        sums = [vector for pixel in pixels for vector in pixel]
        self._watch(sums)
        if self._formula.operations * len(sums) <= _UNROLL_LIMIT:
            scalars = self._formula.load_scalars(k, self._scalars)
            for index, pixel in enumerate(pixels):
                self._store_pixel(pixel, columns, offset, addresses(index), scalars)
            return
        spilled, width = k.local(len(sums) * vector_bytes), len(pixels[0])
        for index, vector in enumerate(sums):
            k.store(spilled + index * vector_bytes, vector)
        scalars = self._formula.load_scalars(k, self._scalars)
        with k.repeat(0, len(pixels)) as row:
            start = spilled + row * (width * vector_bytes)
            pixel = [k.load(start + i * vector_bytes) for i in range(width)]
            self._store_pixel(pixel, columns, offset, addresses(row), scalars)

    def result(self) -> Int | None:
        """What the kernel should return."""
        if self._poison is None:
            return None
        return self._k.load(self._poison).is_nan().any().resized("i64") * NOT_FINITE

    def _store_pixel(
        self, sums: Sequence[Float], columns: int, offset: Int, rows: list[Pointer], scalars: list[Float]
    ) -> None:
        k, formula = self._k, self._formula
        for index, total in enumerate(sums):
            at, lanes = offset + index * k.lanes * FLOAT, columns - index * k.lanes
            others = [formula.load_operand(k, i, rows[i], at, lanes) for i in range(1, len(rows))]
            k.store(rows[0] + at, formula.emit(k, [total, *others], scalars), lanes)

    def _watch(self, values: list[Float]) -> None:
        if self._poison is None:
            return
        k = self._k
        # Zero times their total is NaN if any is not finite. A total that overflows is a harmless alarm.
        totals = values[:4]
        for index, value in enumerate(values[4:]):
            totals[index % 4] += value
        total = sum(totals[1:], totals[0])
        k.store(self._poison, k.load(self._poison).plus_product(total, k.constant(0)))
