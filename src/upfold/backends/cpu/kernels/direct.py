"""Direct convolution: a matrix product whose rows are pixels, read where they lie.

It checks no borders, so every tap of every output must lie inside the source's box.
"""

from dataclasses import dataclass

from upfold.backends.cpu.codegen.builder import FLOAT, WORD, Builder, Carry
from upfold.backends.cpu.codegen.records import Address, Number
from upfold.backends.cpu.codegen.values import Int, Pointer
from upfold.backends.cpu.kernels.correlation import Chunk, Correlation
from upfold.backends.cpu.kernels.dot import DotTile
from upfold.backends.cpu.kernels.epilogue import Epilogue
from upfold.backends.cpu.kernels.formula import Formula
from upfold.backends.cpu.kernels.kernel import SPATIAL, Arguments, C, Kernel, N, View, X, Y, Z

# Address lists are written a vector at a time and read a tile at a time; both may pass the end.
_LIST_SLACK = 16


class DirectRecord(Correlation):
    weights = Address()  # panels: a step of biases, then `depth` words for each chunk
    panel_bytes = Number()
    channels = Number()  # of the output that the columns cover
    depth = Number()
    # How many pixels go through all panels before the next do: few if the panels stay in cache together.
    batch = Number()


@dataclass(frozen=True)
class Direct(Kernel):
    tile: DotTile
    formula: Formula
    watch: bool
    prefetches: bool = False  # the next panel: for weights that do not stay in cache

    def workspace(self, pixels: int, chunks: int) -> int:
        return (chunks + (2 + len(self.formula.per_pixel)) * (pixels + _LIST_SLACK)) * WORD

    def emit(self, k: Builder, arguments: Arguments) -> Int | None:
        record, output, tile = DirectRecord(k, arguments.record), arguments.output, self.tile
        epilogue = Epilogue(k, arguments, self.formula, self.watch, tile.arithmetic.integer)
        grid = {axis: record.grid_range(output, axis) for axis in SPATIAL}
        count = output.length(N)
        for lo, hi in grid.values():
            count *= hi - lo
        first = (output.lo[C] - record.out_channel).at_least(0)
        # A box that holds the last channel takes all remaining columns, which may span several pixels.
        stop = k.select(
            output.hi[C] >= record.out_channel + record.channels,
            record.columns,
            output.hi[C] - record.out_channel,
        )
        with k.when((count > 0) & (first < stop)):
            offsets = arguments.workspace
            self._list_chunks(k, record, arguments.source, offsets)
            pitch = (count + _LIST_SLACK) * WORD
            lists = [
                offsets + (record.chunk_count * WORD + pitch * i) for i in range(1 + len(epilogue.views))
            ]
            self._list_pixels(k, record, grid, [arguments.source, *epilogue.views], lists)
            first_panel = record.weights + first // tile.columns * record.panel_bytes
            with k.repeat(0, count, record.batch) as batch_start:
                batch_stop = (batch_start + record.batch).at_most(count)
                panel = [first_panel]
                with k.repeat(first, stop, tile.columns, panel) as column:
                    channel = record.out_channel + column.at_most(record.columns - tile.columns)
                    with k.repeat(batch_start * WORD, batch_stop * WORD, tile.rows * WORD) as pixel:
                        here = [addresses + pixel for addresses in lists]
                        ahead = tile.share_ahead(pixel // (tile.rows * WORD), record.panel_bytes)
                        self._emit_tile(k, record, epilogue, here, offsets, (panel[0], ahead), channel)
                    panel[0] += record.panel_bytes
        return epilogue.result()

    def _emit_tile(
        self,
        k: Builder,
        record: DirectRecord,
        epilogue: Epilogue,
        lists: list[Pointer],
        offsets: Pointer,
        weights: tuple[Pointer, Int],
        channel: Int,
    ) -> None:
        tile, (panel, ahead) = self.tile, weights
        rows = [k.load_pointer(lists[0] + row * WORD) for row in range(tile.rows)]
        state: Carry = [*tile.load_step(k, panel) * tile.rows, panel + tile.step_bytes]
        with k.loop(0, record.chunk_count * WORD, WORD, state) as chunk:
            start, sums = k.load_int(offsets + chunk), state[:-1]
            span = (start, start + record.depth * FLOAT)
            end = tile.accumulate(k, sums, rows, span, state[-1], ahead if self.prefetches else None)
            state[:] = [*sums, end]
        epilogue.store(
            tile.finish(state[:-1]),
            tile.columns,
            channel,
            lambda row: [k.load_pointer(addresses + row * WORD) for addresses in lists[1:]],
        )

    def _list_chunks(self, k: Builder, record: DirectRecord, source: View, offsets: Pointer) -> None:
        with k.loop(0, record.chunk_count) as index:
            start = Chunk.at(k, record.chunks, index).start
            offset = sum(
                (start[axis] * source.stride[axis] for axis in SPATIAL), record.in_channel * source.item
            )
            k.write(offsets + index * WORD, offset)

    def _list_pixels(
        self,
        k: Builder,
        record: DirectRecord,
        grid: dict[int, tuple[Int, Int]],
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
