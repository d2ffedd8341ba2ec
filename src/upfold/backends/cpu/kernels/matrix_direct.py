"""Direct convolution on a matrix unit, which reads rows only at even steps.

So the inputs are first laid out as an *image*. For each step of a sum it has a plane for each part, with one
vector for each row. The rows are a batch of windows. Or, `in_place`, they are the source's own pixels: each
is then moved once, and a tap is only an offset.
"""

from dataclasses import dataclass
from typing import ClassVar

from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.codegen.records import Address, Number, Record
from upfold.backends.cpu.kernels.direct import Direct, DirectRecord, Term, after_lists, even_batch
from upfold.backends.cpu.kernels.epilogue import Epilogue
from upfold.backends.cpu.kernels.matrix_block import Matrices, MatrixBlock
from upfold.backends.cpu.llvm.emitter import CACHE_LINE, FLOAT, WORD, Carry
from upfold.backends.cpu.llvm.values import Float, Int, Pointer

# The epilogue takes so many pixels at a time, which share its numbers and its operands by channel.
STORED_ROWS = 4
_MOST_LINES = 16  # that a step prefetches; with more, its own loads wait


class MatrixRecord(DirectRecord):
    """A panel has its biases, and then for each step and part a matrix for each vector of columns."""

    pixel_bytes = Number()  # of the source


class Step(Record):
    rows = Number()  # its offset in the image
    inputs = Number()  # and in a window
    left = Number()  # words, from there to the end of the run


class Block(Record):
    """Pixels that are multiplied together."""

    first = Number()
    stop = Number()
    row = Number()  # of the image
    panel = Address()
    channel = Number()


@dataclass(frozen=True)
class MatrixDirect(Direct):
    """Its tile is half of a block's rows."""

    uses_matrices: ClassVar[bool] = True
    parts: ClassVar[int] = 1  # a step takes so many vectors of words from each window

    in_place: bool = False  # needs a dense source, and steps of one pixel
    ragged: bool = True  # whether a run of inputs may end within a step

    def image_bytes(self, steps: int, planes: int, rows: int) -> int:
        """The workspace beyond `workspace`, for an image of so many `planes` for each part."""
        lanes = self.tile.lanes
        rows += 1 + (2 * lanes if self.in_place else -rows % (2 * lanes))
        return steps * Step.size + rows * (planes * self.parts * lanes + 1) * FLOAT + 3 * CACHE_LINE

    @property
    def step_bytes(self) -> int:
        """Of a panel."""
        return self.parts * self.tile.lanes * self.tile.step_bytes

    def as_parts(self, words: list[Float]) -> list[Float]:
        return words

    def finish(self, sums: "Sums", first: Int) -> list[Float]:
        """The results for `STORED_ROWS` pixels, before the epilogue."""
        totals, biases = sums.rows(first), self.tile.load_step(sums.k, sums.block.panel)
        return list(map(self.tile.arithmetic.add, totals, biases * STORED_ROWS))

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
        record, height = MatrixRecord(k, record.address), 2 * k.lanes
        batch = even_batch(count, record.batch, height)
        image = Image(self, record, lists[0], count, batch, terms, after_lists(lists, count))
        sums = Sums(self, image, epilogue, lists[1:])
        with k.isa.using_matrices(k), k.repeat(0, count, batch) as first:
            stop = (first + batch).at_most(count)
            rows = image.start if self.in_place else image.gather(first, stop)
            # While one panel is in use, its blocks fetch the next.
            lines = k.integer(self.step_bytes // CACHE_LINE).ceil_div((stop - first).ceil_div(height))
            pace = lines.at_most(_MOST_LINES) * CACHE_LINE
            with self._panels(k, record, columns) as (panel, channel):
                is_last = (stop >= count) & (channel + self.tile.columns >= record.out_channel + columns[1])
                state: Carry = [first, panel + record.panel_bytes]
                with k.until_done(state) as again:
                    start, end = state[0], image.block_end(state[0]).at_most(stop)
                    row = image.row(start)
                    # One more turn, without rows, stores the last block.
                    used = k.select(start < stop, image.row(end - 1) - row + 1, k.integer(0))
                    MatrixBlock(k, 2, self.tile.vectors).clear()
                    with k.repeat(0, k.select(used > 0, image.step_count, k.integer(1)), 1, state) as index:
                        self._add_step(image, index, rows + row * image.pitch, used, panel)
                        if self.prefetches:
                            with k.repeat(0, pace, CACHE_LINE) as line:
                                k.prefetch(state[1] + line, level=2)
                            state[1] += pace
                        sums.prefetch(start + index * sums.share, end, channel)
                        # Between the steps, so that the matrix unit and the vector unit work at once.
                        sums.store(k.select(used > 0, sums.share, k.integer(height)))
                    sums.take(start, end, row, panel, channel)
                    state[0] = end
                    again.append((end < stop) | is_last & (used > 0))

    def _add_step(self, image: "Image", index: Int, rows: Pointer, used: Int, panel: Pointer) -> None:
        k, tile, matrix = image.k, self.tile, image.k.lanes * image.pitch
        rows, panel = rows + image.step(index).rows, panel + (index * self.step_bytes + tile.step_bytes)
        inputs = [Matrices(rows + image.plane * i, image.pitch, matrix) for i in range(self.parts)]
        weights = [
            Matrices(panel + i * tile.vectors * matrix, image.pitch, matrix, passing=True)
            for i in range(self.parts)
        ]
        for halves in (1, 2):
            with k.when(used.within((halves - 1) * k.lanes + 1, halves * k.lanes + 1)):
                MatrixBlock(k, halves, tile.vectors).add(inputs, weights, tile.arithmetic.integer)


class Image:
    """With the list of steps: each run's first, then each run's second, so that neighbouring taps meet."""

    def __init__(
        self,
        kernel: MatrixDirect,
        record: MatrixRecord,
        windows: Pointer,
        count: Int,
        batch: Int,
        terms: tuple[Pointer, Int],
        free: Pointer,
    ) -> None:
        self.k = k = record.k
        self._kernel, self.record, self._windows, self._steps = kernel, record, windows, free
        self.pitch, runs, words = k.lanes * FLOAT, terms[1] // Term.size, kernel.parts * k.lanes
        self.step_count = record.depth.ceil_div(words) * runs
        self._rows = end = free + self.step_count * Step.size
        origin, corner, height = k.load_pointer(windows), Term(k, terms[0]).inputs, batch
        if kernel.in_place:
            with k.repeat(0, count, k.lanes) as at:
                offsets = k.read(Pointer, "ptr", windows + at * WORD, k.lanes).to_int() - origin.to_int()
                k.write(self._rows + at * FLOAT, self._in_pixels(offsets).resized("i32"))
            last_run = Term.at(k, terms[0], runs - 1).inputs
            height = self.row(count - 1) + self._in_pixels(last_run - corner) + 1
            end += (count + 2 * k.lanes) * FLOAT
        self.start = end + (-end.to_int() & CACHE_LINE - 1)
        # An odd number of lines, so that a row's planes fall into different sets of the cache.
        self.plane = (height + 2 * k.lanes * kernel.in_place | 1) * self.pitch
        with k.repeat(0, record.depth.ceil_div(words)) as turn, k.repeat(0, runs) as run:
            index, inputs = turn * runs + run, Term.at(k, terms[0], run).inputs
            step = self.step(index)
            step.inputs, step.left = inputs + turn * words * FLOAT, record.depth - turn * words
            step.rows = (
                turn * kernel.parts * self.plane + self._in_pixels(inputs - corner) * self.pitch
                if kernel.in_place
                else index * kernel.parts * self.plane
            )
        if kernel.in_place:
            with k.repeat(0, height) as row:
                self._fill(origin + row * record.pixel_bytes, self.start + row * self.pitch, runs)

    def step(self, index: Int) -> Step:
        return Step.at(self.k, self._steps, index)

    def window(self, pixel: Int) -> Pointer:
        return self.k.load_pointer(self._windows + pixel * WORD)

    def row(self, pixel: Int) -> Int:
        if not self._kernel.in_place:
            return pixel
        return self.k.read(Int, "i32", self._rows + pixel * FLOAT).resized("i64")

    def block_end(self, pixel: Int) -> Int:
        """After the pixels that share a block with this, its first. It may pass the end of the list."""
        k, height = self.k, 2 * self.k.lanes
        if not self._kernel.in_place:
            return pixel + height
        rows = k.read(Int, "i32", self._rows + pixel * FLOAT, height)
        return pixel + ((rows - rows.lane(0) >= height).lane_bits() | 1 << height).trailing_zeros()

    def gather(self, first: Int, stop: Int) -> Pointer:
        """Takes in a batch of windows. Returns where row 0 would be."""
        start = self.start + first * -self.pitch
        with self.k.repeat(first, stop + (STORED_ROWS - 1) & -STORED_ROWS) as pixel:
            self._fill(self.window(pixel), start + pixel * self.pitch, 1)
        return start

    def _fill(self, window: Pointer, row: Pointer, every: Int | int) -> None:
        k, kernel = self.k, self._kernel
        with k.repeat(0, self.step_count, every) as index:
            step = self.step(index)
            start, target = window + step.inputs, row + step.rows
            words = [
                k.load(start + i * self.pitch, step.left - i * k.lanes if kernel.ragged else None)
                for i in range(kernel.parts)
            ]
            for i, part in enumerate(kernel.as_parts(words)):
                k.store(target + self.plane * i, part)

    def _in_pixels(self, size: Int) -> Int:
        """Vectors have no division of integers."""
        pixel = self.record.pixel_bytes.to_float("double")
        quotient = size.to_float("double") * (pixel.like(1) / pixel).splat(size.lanes)
        return (quotient + quotient.like(0.5)).to_int("i64")


class Sums:
    """The last block's, on their way to the output."""

    def __init__(self, kernel: MatrixDirect, image: Image, epilogue: Epilogue, lists: list[Pointer]) -> None:
        self.k = k = image.k
        self._kernel, self._tile, self._epilogue, self._lists = kernel, kernel.tile, epilogue, lists
        self.image, self.block = image, Block(k, k.local(Block.size))
        self._sums = k.local(2 * k.lanes * kernel.tile.step_bytes)
        self.block.first = self.block.stop = 0
        # So many pixels after each step leave none after the last.
        self.share = k.integer(2 * k.lanes // STORED_ROWS).ceil_div(image.step_count) * STORED_ROWS

    def take(self, first: Int, stop: Int, row: Int, panel: Pointer, channel: Int) -> None:
        block = self.block
        MatrixBlock(self.k, 2, self._tile.vectors).store(self._sums, self._tile.step_bytes)
        block.first, block.stop, block.row, block.panel, block.channel = first, stop, row, panel, channel

    def prefetch(self, first: Int, stop: Int, channel: Int) -> None:
        """What the epilogue will touch for a share of the block that is being multiplied."""
        k = self.k
        with k.loop(first, (first + self.share).at_most(stop)) as pixel:
            for view, row in zip(self._epilogue.views, self._addresses(pixel), strict=True):
                for line in range(0, self._tile.columns * view.item, CACHE_LINE):
                    k.prefetch(row + (channel * view.item + line), level=2)

    def store(self, count: Int) -> None:
        tile, block = self._tile, self.block
        start = block.first
        block.first = start + count
        with self.k.loop(start, (start + count).at_most(block.stop), STORED_ROWS) as first:
            results = tile.finish(self._kernel.finish(self, first))
            self._epilogue.store(
                results, tile.columns, block.channel, lambda i: self._addresses(self.within(first + i))
            )

    def within(self, pixel: Int) -> Int:
        """The block's last pixel stands for those after it. Gathered rows repeat it themselves."""
        return pixel.at_most(self.block.stop - 1) if self._kernel.in_place else pixel

    def row(self, pixel: Int) -> list[Float]:
        offset = (self.image.row(pixel) - self.block.row) * self._tile.step_bytes
        return self._tile.load_step(self.k, self._sums + offset)

    def rows(self, first: Int) -> list[Float]:
        return [vector for i in range(STORED_ROWS) for vector in self.row(self.within(first + i))]

    def _addresses(self, pixel: Int) -> list[Pointer]:
        return [self.k.load_pointer(addresses + pixel * WORD) for addresses in self._lists]
