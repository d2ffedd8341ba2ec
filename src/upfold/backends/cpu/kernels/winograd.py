"""Winograd convolution, as three kernels that run in turn on one box and share their workspace.

`Spread` transforms each tile's inputs to points, `Products` does one matrix product for each point, and
`Collect` transforms the products back to pixels. `Repair` then redoes those that rounding may have spoiled.
"""

from collections.abc import Callable
from dataclasses import dataclass

from upfold.algorithms.cook_toom import Transform, cook_toom
from upfold.backends.cpu.codegen.builder import CACHE_LINE, FLOAT, Builder
from upfold.backends.cpu.codegen.values import Float, Int, Pointer
from upfold.backends.cpu.kernels.arithmetic import Arithmetic
from upfold.backends.cpu.kernels.dot import DotTile
from upfold.backends.cpu.kernels.epilogue import Epilogue
from upfold.backends.cpu.kernels.formula import Formula
from upfold.backends.cpu.kernels.kernel import Arguments, Kernel, vectors_between
from upfold.backends.cpu.kernels.lattice import Lattice, tiles
from upfold.backends.cpu.kernels.linear_maps import V, multiply
from upfold.backends.cpu.kernels.range_watch import RangeWatch, Watched
from upfold.backends.cpu.kernels.storage import item_bytes, store_numbers
from upfold.backends.cpu.kernels.winograd_space import Workspace
from upfold.support.types import Array


def transforms(lattice: Lattice) -> tuple[Transform, Transform]:
    return cook_toom(lattice.outputs[0], lattice.taps[0]), cook_toom(lattice.outputs[1], lattice.taps[1])


def doublings(lattice: Lattice) -> int:
    """How often integer weights are doubled, to keep their transform whole: once for each axis with one."""
    return sum(outputs > 1 for outputs in lattice.outputs)


def _multiply_both_ways(
    k: Builder,
    down: Array,
    across: Array,
    load: Callable[[int, int], V],
    use: Callable[[list[V]], None],
    unfinished: Callable[[], list[Float]] = list,
) -> None:
    """Passes each row of `down @ values @ across.T` to `use`."""
    columns = []
    for x in range(across.shape[1]):
        columns.append(multiply(k, down, [load(y, x) for y in range(down.shape[1])]))
        k.keep_order(*columns[-1], *unfinished())
    for row in zip(*columns, strict=True):
        results = multiply(k, across, row)
        use(results)
        k.keep_order(*results)


@dataclass(frozen=True)
class Spread(Kernel):
    """Integer inputs are transformed as floats, which is exact."""

    lattice: Lattice
    width: int  # channels at a time
    arithmetic: Arithmetic
    watched: Watched | None  # None if the transform is exact

    def emit(self, k: Builder, arguments: Arguments) -> None:
        space, lattice = Workspace(k, arguments), self.lattice
        record, (down, across) = space.record, transforms(lattice)
        space.header.tile_count = space.header.suspect_count = 0
        source, dtype, first = arguments.source, self.arithmetic.input_dtype, record.in_channel
        reading, zero_point = (source, record.zeros), record.zero_point.to_float().splat(k.lanes)
        with (
            k.when(space.first < space.stop),
            tiles(k, lattice, record, arguments.output, space.tables, reading, None) as tile,
        ):
            index = space.header.tile_count
            space.header.tile_count = index + 1
            watch = RangeWatch(k, space, self.watched) if self.watched else None
            state = watch.state if watch else []
            with k.repeat(0, record.chunk_count, 1, state) as chunk:
                table = tile.first_chunk + chunk * lattice.chunk_bytes
                row = space.inputs + (
                    index * space.input_row + (chunk * record.channels - first) * item_bytes(dtype)
                )
                with vectors_between(k, first, first + record.channels, self.width, state) as channel:
                    target = [row + channel * item_bytes(dtype)]

                    def load(y: int, x: int) -> Float:
                        value = source.load(
                            tile.input(table, y, x, channel * source.item, prefetch=True), self.width
                        )
                        if watch:
                            watch.see(y, x, value)
                        return value - zero_point if self.arithmetic.integer else value

                    def store(points: list[Float]) -> None:
                        for point in points:
                            store_numbers(k, dtype, target[0], point, self.width)
                            target[0] += space.input_point

                    _multiply_both_ways(
                        k, down.data, across.data, load, store, watch.unfinished if watch else list
                    )
                    if watch:
                        watch.next_channels()
            if watch:
                watch.judge(tile, space.inputs + index * space.input_row, self.width)


@dataclass(frozen=True)
class Products(Kernel):
    tile: DotTile

    def emit(self, k: Builder, arguments: Arguments) -> None:
        space, tile = Workspace(k, arguments), self.tile
        record, count = space.record, space.header.tile_count
        products, depth = space.products(), record.depth
        first_panel = record.weights + space.first // tile.columns * record.panel_bytes
        with k.when(count > 0), k.repeat(0, record.points) as point:
            inputs = space.inputs + point * space.input_point
            panel = [first_panel + point * record.point_bytes]
            with k.repeat(space.first, space.stop, tile.columns, panel) as column:
                start = column.at_most(record.columns - tile.columns)
                target = products + (point * space.product_point + start * FLOAT)
                next_panel = k.select(
                    column + tile.columns < space.stop,
                    record.panel_bytes,
                    record.point_bytes - (column - space.first) // tile.columns * record.panel_bytes,
                )
                with k.repeat(0, count, tile.rows) as row:
                    ahead = tile.share_ahead(row // tile.rows, next_panel)
                    left = count - row
                    for least, rows in self.heights():
                        with k.when((left >= least) if rows == tile.rows else left.within(least, rows + 1)):
                            at = [(row + i).at_most(count - 1) for i in range(rows)]
                            sums = [k.constant(0)] * (rows * tile.vectors)
                            sources = [inputs + i * space.input_row for i in at]
                            span = (k.integer(0), depth * FLOAT)
                            tile.accumulate(k, sums, sources, span, panel[0], ahead)
                            for i, vectors in zip(at, tile.finish(sums), strict=True):
                                for v, vector in enumerate(vectors):
                                    address = target + i * space.product_row + v * k.lanes * FLOAT
                                    k.store(address, vector, tile.columns - v * k.lanes)
                panel[0] += record.panel_bytes

    def heights(self) -> list[tuple[int, int]]:
        """The tiles emitted, as (fewest rows that it is used for, rows): lower ones finish a short list."""
        rows = [*range(2, self.tile.rows, 2), self.tile.rows]
        return list(zip([1, *(r + 1 for r in rows)], rows, strict=False))


@dataclass(frozen=True)
class Collect(Kernel):
    lattice: Lattice
    width: int
    formula: Formula
    arithmetic: Arithmetic

    def emit(self, k: Builder, arguments: Arguments) -> None:
        space, lattice = Workspace(k, arguments), self.lattice
        record = space.record
        epilogue = Epilogue(k, arguments, self.formula, self.arithmetic.integer)
        writing = (epilogue.views, space.tables + lattice.table_bytes(0, len(epilogue.views)))
        products = space.products() + record.out_channel * -FLOAT
        channels = (record.out_channel + space.first, record.out_channel + space.stop)
        space.header.tile_count = 0
        with (
            k.when(space.first < space.stop),
            tiles(k, lattice, record, arguments.output, space.tables, None, writing) as tile,
        ):
            index = space.header.tile_count
            space.header.tile_count = index + 1
            with vectors_between(k, *channels, self.width) as channel:
                points = products + (index * space.product_row + channel * FLOAT)
                if k.lanes * arguments.output.item >= CACHE_LINE:
                    tile.prefetch_outputs(channel * arguments.output.item)
                bias = k.load(record.bias + channel * FLOAT, self.width)
                if self.arithmetic.integer:
                    exact = self._transform(k, Int, "i32", points, space.product_point)
                    sums = [((value >> doublings(lattice)) + bias.bits()).as_float() for value in exact]
                else:
                    sums = [
                        value + bias
                        for value in self._transform(k, Float, "float", points, space.product_point)
                    ]
                epilogue.store([[total] for total in sums], self.width, channel, tile.outputs)

    def _transform(self, k: Builder, kind: type[V], element: str, points: Pointer, step: Int) -> list[V]:
        """A tile's pixels, row by row."""
        (down, across), addresses = transforms(self.lattice), [points]
        columns: list[list[V]] = []

        def load(x: int, y: int) -> V:
            addresses.append(addresses[-1] + step)
            return k.load_as(kind, element, addresses[-2], self.width)

        # Along rows first, so that the points are read in order. That yields the pixels by columns.
        _multiply_both_ways(k, across.inverse, down.inverse, load, columns.append)
        return [value for row in zip(*columns, strict=True) for value in row]
