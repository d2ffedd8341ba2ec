"""A matrix product of two tensors. Panels of the second are packed as they are needed, for the dot tile."""

from dataclasses import dataclass, replace
from math import prod

from upfold.backends.axes import AXES, NCHW, Box, X, tensor_axes
from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.kernels.arithmetic import Arithmetic
from upfold.backends.cpu.kernels.dot import DotTile
from upfold.backends.cpu.kernels.kernel import Arguments, Kernel, View
from upfold.backends.cpu.llvm.emitter import FLOAT
from upfold.backends.cpu.llvm.values import Int, Pointer
from upfold.backends.cpu.lowering.basic import shift_stage
from upfold.backends.cpu.lowering.tiles import MANY_ROWS, best_tile, tile_cycles
from upfold.backends.cpu.stage import SAME_BOX, Call, Input, Stage
from upfold.backends.cpu.target import Target
from upfold.ir.dims import Sizes
from upfold.ir.graph import Node
from upfold.support.integers import ceil_div

# Terms in a panel. One of four vectors then takes 32 KiB, which the first cache holds, and sums stay short.
_DEPTH = 128


def dot_stage(node: Node, sizes: Sizes, target: Target) -> Stage:
    (a, b), y = node.inputs, node.output
    depth, columns = (max(size, 1) for size in sizes.shape(b.shape[-2:]))
    tile = best_tile(1, _DEPTH, target.vectors(columns) * target.lanes, MANY_ROWS, Arithmetic.FLOATS, target)
    kernel = MatrixProduct(tile, tensor_axes(y.rank)[-2])

    def cycles(box: Box) -> float:
        rows = box[kernel.rows]
        panels = prod(box) / rows / box[X] * ceil_div(box[X], tile.columns)
        return panels * (depth * tile.columns + ceil_div(rows, tile.rows) * tile_cycles(tile, depth, target))

    stage = Stage(
        f"matrix product, tile {tile}",
        (Input(a), Input(b)),
        lambda: [Call(kernel)],
        cycles,
        NCHW,
        dtype="float32",  # the output holds partial sums
        workspace=lambda box, aligned: _DEPTH * (tile.step_bytes + tile.rows * FLOAT),
        unit=tuple({X: tile.columns, kernel.rows: tile.rows}.get(axis, 1) for axis in AXES),
    )
    if y.dtype == "float32":
        return stage
    return shift_stage(Input(replace(stage, edges=y), SAME_BOX), NCHW, target)


@dataclass(frozen=True)
class MatrixProduct(Kernel):
    """Both inputs may have any strides."""

    tile: DotTile
    rows: int  # the axis before X, along which the second input has its depth

    def emit(self, k: Builder, arguments: Arguments) -> None:
        (a, b), output, tile, rows = arguments.inputs, arguments.output, self.tile, self.rows
        panel, spare = arguments.workspace, arguments.workspace + _DEPTH * tile.step_bytes
        with (
            output.positions([axis for axis in AXES if axis not in (rows, X)]) as batch,
            k.repeat(output.lo[X], output.hi[X], tile.columns) as column,
            k.repeat(0, a.hi[X], _DEPTH) as first,  # once even without any term
        ):
            terms, width = (a.hi[X] - first).at_most(_DEPTH), (output.hi[X] - column).at_most(tile.columns)
            self._pack(b, b.address_at(batch | {rows: first, X: column}), panel, terms, width)
            with k.repeat(output.lo[rows], output.hi[rows], tile.rows) as row:
                places = [batch | {rows: (row + i).at_most(output.hi[rows] - 1)} for i in range(tile.rows)]
                sources = [
                    _contiguous(a, a.address_at(place | {X: first}), terms, spare + i * _DEPTH * FLOAT)
                    for i, place in enumerate(places)
                ]
                sums = [k.constant(0)] * tile.sum_count
                with k.when(terms > 0, sums):
                    tile.accumulate(k, sums, sources, (k.integer(0), terms * FLOAT), panel)
                for i, vectors in enumerate(tile.finish(sums)):
                    with k.when(row + i < output.hi[rows]):
                        target = output.address_at(places[i] | {X: column})
                        for v, vector in enumerate(vectors):
                            address, count = target + v * k.lanes * FLOAT, width - v * k.lanes
                            earlier = k.load(address, k.select(first > 0, count, k.integer(0)))
                            k.store(address, earlier + vector, count)

    def _pack(self, b: View, start: Pointer, panel: Pointer, terms: Int, width: Int) -> None:
        k, tile = b.k, self.tile
        in_rows = b.stride[X].equals(b.item)
        with k.loop(0, terms) as term:
            source, target = start + term * b.stride[self.rows], panel + term * tile.step_bytes
            for lane in range(0, tile.columns, k.lanes):
                count = k.select(in_rows, width - lane, k.integer(0))
                k.store(target + lane * FLOAT, b.load(source + lane * b.item, count))
            with k.when(~in_rows):
                _copy_strided(b, source, width, target)


def _contiguous(a: View, start: Pointer, terms: Int, spare: Pointer) -> Pointer:
    """A row as neighbouring float32 numbers: where it lies, or else copied to `spare`."""
    k, row = a.k, [start]
    with k.when(~(a.stride[X].equals(FLOAT) & int(a.dtype == "float32")), row):
        _copy_strided(a, start, terms, spare)
        row[0] = spare
    return row[0]


def _copy_strided(view: View, start: Pointer, count: Int, target: Pointer) -> None:
    with view.k.loop(0, count) as index:
        view.k.store(target + index * FLOAT, view.load(start + index * view.stride[X], 1), 1)
