"""Direct convolution: a matrix product whose rows are pixels, read where they lie.

It checks no borders inside a tile. Either every tap lies inside the source's box, or the output is taken in
regions that each have one set of taps that do.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from upfold.backends.axes import SPATIAL, C, N, X, Y, Z
from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.codegen.records import Address, Number, Record
from upfold.backends.cpu.kernels.correlation import Chunk, Correlation
from upfold.backends.cpu.kernels.dot import DotTile
from upfold.backends.cpu.kernels.epilogue import Epilogue
from upfold.backends.cpu.kernels.formula import Formula
from upfold.backends.cpu.kernels.kernel import Arguments, Kernel, View
from upfold.backends.cpu.kernels.long_sums import LongSums
from upfold.backends.cpu.llvm.emitter import CACHE_LINE, FLOAT, WORD
from upfold.backends.cpu.llvm.values import Float, Int, Pointer

# Address lists are written a vector at a time and read a tile at a time; both may pass the end.
_LIST_SLACK = 16


class DirectRecord(Correlation):
    weights = Address()  # panels: a step of biases, then `depth` words for each chunk
    panel_bytes = Number()
    channels = Number()  # of the output that the columns cover
    depth = Number()
    # How many pixels go through all panels before the next do: few if the panels stay in cache together.
    batch = Number()


class Term(Record):
    """Where one chunk starts: in a pixel's inputs, and in a panel."""

    inputs = Number()
    weights = Number()


_Grid = dict[int, tuple[Int, Int]]


def _pixel_count(output: View, grid: _Grid) -> Int:
    count = output.length(N)
    for lo, hi in grid.values():
        count *= hi - lo
    return count


def listed(k: Builder, lists: list[Pointer], offset: Int) -> Callable[[Int | int], list[Pointer]]:
    """For an epilogue: finds the pixels that are listed from byte `offset` on."""
    return lambda row: [k.load_pointer(addresses + offset + row * WORD) for addresses in lists[1:]]


def after_lists(lists: list[Pointer], count: Int) -> Pointer:
    """The first free line of the workspace."""
    free = lists[-1] + (count + _LIST_SLACK) * WORD
    return free + (-free.to_int() & CACHE_LINE - 1)


def even_batch(count: Int, most: Int, rows: int) -> Int:
    """Pixels in a batch, in whole tiles. Batches are equal, because each passes through all the weights."""
    return count.ceil_div(count.ceil_div(most) * rows) * rows


def _any_nan(values: list[Float]) -> Int:
    """Infinities of both signs raise a harmless alarm."""
    totals = values[:2]
    for index, value in enumerate(values[2:]):
        totals[index % 2] += value
    return sum(totals[1:], totals[0]).is_nan().any()


@contextmanager
def _spans(
    k: Builder, record: Correlation, source: View, axis: int, lo: Int, hi: Int
) -> Iterator[tuple[Int, Int]]:
    """Loops over the runs of positions in which no tap enters or leaves the source."""
    start = [lo]
    with k.until_done(start) as again:
        end = [hi]
        with k.loop(0, record.chunk_count, 1, end) as index:
            for edge in (source.lo[axis], source.hi[axis]):
                crossing = (edge - Chunk.at(k, record.chunks, index).start[axis]).ceil_div(
                    record.in_step[axis]
                )
                end[0] = k.select(crossing > start[0], end[0].at_most(crossing), end[0])
        yield start[0], end[0]
        start[0] = end[0]
        again.append(end[0] < hi)


@dataclass(frozen=True)
class Direct(Kernel):
    tile: DotTile
    formula: Formula
    has_absent: bool = False  # whether some weights are `ABSENT`
    prefetches: bool = False  # the next panel: for weights that do not stay in cache
    skips_padding: bool = False
    long_sums: bool = False

    def workspace(self, pixels: int, chunks: int) -> int:
        return chunks * Term.size + (2 + len(self.formula.per_pixel)) * (pixels + _LIST_SLACK) * WORD

    def emit(self, k: Builder, arguments: Arguments) -> None:
        record, output, source = DirectRecord(k, arguments.record), arguments.output, arguments.source
        epilogue = Epilogue(k, arguments, self.formula, self.tile.arithmetic.integer)
        whole = {axis: record.grid_range(output, axis) for axis in SPATIAL}
        first = (output.lo[C] - record.out_channel).at_least(0)
        # A box that holds the last channel takes all remaining columns, which may span several pixels.
        has_last = output.hi[C] >= record.out_channel + record.channels
        stop = k.select(has_last, record.columns, output.hi[C] - record.out_channel)
        with k.when((_pixel_count(output, whole) > 0) & (first < stop)), ExitStack() as loops:
            grid = whole
            if self.skips_padding:
                grid = {
                    axis: loops.enter_context(_spans(k, record, source, axis, *whole[axis]))
                    for axis in SPATIAL
                }
            terms = (arguments.workspace, self._list_terms(k, record, source, grid, arguments.workspace))
            count = _pixel_count(output, grid)
            lists = [
                terms[0] + (terms[1] + (count + _LIST_SLACK) * WORD * i)
                for i in range(1 + len(epilogue.views))
            ]
            self._list_pixels(k, record, grid, [source, *epilogue.views], lists)
            self._multiply(k, record, epilogue, (first, stop), count, lists, terms)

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
        tile = self.tile
        with k.repeat(0, count, record.batch) as batch_start:
            batch_stop = (batch_start + record.batch).at_most(count)
            with (
                self._panels(k, record, columns) as (panel, channel),
                k.repeat(batch_start * WORD, batch_stop * WORD, tile.rows * WORD) as pixel,
            ):
                rows = [k.load_pointer(lists[0] + pixel + row * WORD) for row in range(tile.rows)]
                ahead = tile.share_ahead(pixel // (tile.rows * WORD), record.panel_bytes)
                fast = partial(tile.accumulate, ahead=ahead if self.prefetches else None)
                sums = self._sums(k, record, fast, rows, panel, terms)
                if self.has_absent:
                    with k.when(_any_nan(sums), sums):
                        sums[:] = self._sums(k, record, tile.accumulate_present, rows, panel, terms)
                epilogue.store(tile.finish(sums), tile.columns, channel, listed(k, lists, pixel))

    @contextmanager
    def _panels(
        self, k: Builder, record: DirectRecord, columns: tuple[Int, Int]
    ) -> Iterator[tuple[Pointer, Int]]:
        """Loops over the panels of some columns, each with its first output channel."""
        width = self.tile.columns
        panel = [record.weights + columns[0] // width * record.panel_bytes]
        with k.repeat(*columns, width, panel) as column:
            yield panel[0], record.out_channel + column.at_most(record.columns - width)
            panel[0] += record.panel_bytes

    def _sums(
        self,
        k: Builder,
        record: DirectRecord,
        accumulate: Callable[..., None],
        rows: list[Pointer],
        panel: Pointer,
        terms: tuple[Pointer, Int],
    ) -> list[Float]:
        tile, step = self.tile, self.tile.fold * FLOAT
        sums, long_sums = tile.first_sums(k, panel), LongSums(k, tile.sum_count, self.long_sums)
        with k.loop(0, terms[1], Term.size, sums) as at:
            term = Term(k, terms[0] + at)
            start, weights = term.inputs, panel + term.weights
            with long_sums.blocks(start, start + record.depth * FLOAT, step, sums) as span:
                accumulate(k, sums, rows, span, weights + (span[0] - start) * (tile.step_bytes // step))
        long_sums.finish(sums)
        return sums

    def _list_terms(self, k: Builder, record: DirectRecord, source: View, grid: _Grid, terms: Pointer) -> Int:
        """Lists the chunks that count, and returns the list's size in bytes."""
        size = [k.integer(0)]
        with k.loop(0, record.chunk_count, 1, size) as index:
            start, term = Chunk.at(k, record.chunks, index).start, Term(k, terms + size[0])
            term.inputs = sum((start[a] * source.stride[a] for a in SPATIAL), record.in_channel * source.item)
            term.weights = (index * record.depth // self.tile.fold + 1) * self.tile.step_bytes
            counts = k.integer(1, "i1")
            for axis in SPATIAL if self.skips_padding else ():
                counts &= source.holds(axis, grid[axis][0] * record.in_step[axis] + start[axis])
            size[0] += counts.resized("i64") * Term.size
        return size[0]

    def _list_pixels(
        self,
        k: Builder,
        record: DirectRecord,
        grid: _Grid,
        views: list[View],
        lists: list[Pointer],
    ) -> None:
        """Lists the address of every pixel in each view. The last is repeated to fill a whole tile."""
        group = k.lanes * FLOAT // WORD
        width = grid[X][1] - grid[X][0]
        filled = [k.integer(0)]
        with (
            k.repeat(views[1].lo[N], views[1].hi[N], 1, filled) as n,
            k.repeat(*grid[Z], 1, filled) as z,
            k.repeat(*grid[Y], 1, filled) as y,
        ):
            position = {Z: z, Y: y, X: grid[X][0]}
            reading = {axis: index * record.in_step[axis] for axis, index in position.items()}
            writing = {axis: record.output_index(axis, index) for axis, index in position.items()}
            for i, (view, addresses) in enumerate(zip(views, lists, strict=True)):
                step = (record.out_step if i else record.in_step)[X] * view.stride[X]
                row = [
                    view.address_at({N: n, **(writing if i else reading)}) + k.integers(range(group)) * step
                ]
                with k.repeat(filled[0], filled[0] + width, group, row) as pixel:
                    k.write(addresses + pixel * WORD, row[0])
                    row[0] += step * group
            filled[0] += width
        for addresses in lists:
            end = addresses + filled[0] * WORD
            k.write(end, k.load_pointer(end + -WORD).splat(self.tile.rows))
