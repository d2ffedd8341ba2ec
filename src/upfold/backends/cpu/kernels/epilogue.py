"""The end of a convolution kernel: from sums in registers, through the formula, to the output."""

from collections.abc import Callable, Iterator, Sequence

from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.kernels.formula import Formula
from upfold.backends.cpu.kernels.kernel import Arguments, View
from upfold.backends.cpu.llvm.emitter import FLOAT
from upfold.backends.cpu.llvm.values import Float, Int, Number, Pointer

# Past this many operations in all, a tile goes through a loop: unrolled, it would be slow to compile.
_UNROLL_LIMIT = 150


class Epilogue:
    """`integer` sums come as the bits of floats."""

    def __init__(self, k: Builder, arguments: Arguments, formula: Formula, integer: bool) -> None:
        self._k, self._formula, self._arguments, self._integer = k, formula, arguments, integer
        # Kernels keep a table of addresses for each of these.
        self.views: list[View] = [arguments.output, *(arguments.inputs[i] for i in formula.per_pixel)]
        self._stores_sums = integer and arguments.output.dtype == "int32" and formula == Formula()

    def store(
        self,
        pixels: Sequence[Sequence[Float]],
        columns: int,
        first: Int,
        addresses: Callable[[Int | int], list[Pointer]],
    ) -> None:
        """Stores `columns` channels of each pixel, from `first` on. `addresses` finds it in `views`."""
        k, vector_bytes, output = self._k, self._k.lanes * FLOAT, self.views[0]
        sums = [vector for pixel in pixels for vector in pixel]
        unrolled = self._formula.operations * len(sums) <= _UNROLL_LIMIT
        if not unrolled:
            spilled = k.local(len(sums) * vector_bytes)
            for index, vector in enumerate(sums):
                k.store(spilled + index * vector_bytes, vector)
        k.keep_order()
        scalars = self._formula.load_scalars(k, self._arguments.scalars)
        by_channel = [
            {
                i: self._formula.load_operand(i, view, view.base, first + start, columns - start)
                for i, view in enumerate(self._arguments.inputs)
                if self._formula.kinds[i] == "channel"
            }
            for start in range(0, columns, k.lanes)
        ]

        def store_pixel(pixel: Sequence[Float], rows: list[Pointer]) -> None:
            for run in self._runs(columns):
                start = run[0] * k.lanes
                results = [
                    self._finished(
                        pixel[v], by_channel[v], rows, first + v * k.lanes, columns - v * k.lanes, scalars
                    )
                    for v in run
                ]
                address = rows[0] + (first + start) * output.item
                if self._stores_sums:
                    k.store(address, results[0], columns - start)
                else:
                    self._formula.store_results(output, address, columns - start, results)

        if unrolled:
            for index, pixel in enumerate(pixels):
                store_pixel(pixel, addresses(index))
            return
        width = len(pixels[0])
        with k.repeat(0, len(pixels)) as row:
            sums_at = spilled + row * (width * vector_bytes)
            store_pixel([k.load(sums_at + i * vector_bytes) for i in range(width)], addresses(row))

    def _runs(self, columns: int) -> Iterator[range]:
        """The vectors of a pixel that are stored together: as bytes, several fill one register."""
        k, done = self._k, 0
        most = FLOAT if k.isa.narrows_together and self.views[0].item == 1 else 1
        while done * k.lanes < columns:
            whole = min(max(columns // k.lanes - done, 1), most)
            count = 1 << whole.bit_length() - 1
            yield range(done, done + count)
            done += count

    def _finished(
        self,
        total: Float,
        known: dict[int, Number],
        rows: list[Pointer],
        at: Int,
        lanes: int,
        scalars: list[Float],
    ) -> Number:
        if self._stores_sums:
            return total
        formula = self._formula
        operands = {0: total.bits() if self._integer else total, **known}
        for index, view, row in zip(formula.per_pixel, self.views[1:], rows[1:], strict=True):
            operands[index] = formula.load_operand(index, view, row, at, lanes)
        return formula.evaluate(self._k, operands, scalars)
