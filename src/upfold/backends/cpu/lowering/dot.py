"""A matrix product of two tensors. Panels of the second are packed as they are needed, for the dot tile."""

from dataclasses import dataclass, replace
from math import prod

from upfold.backends.axes import AXES, NCHW, Box, X, tensor_axes
from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.kernels.arithmetic import Arithmetic
from upfold.backends.cpu.kernels.dot import DotTile
from upfold.backends.cpu.kernels.kernel import Arguments, Kernel
from upfold.backends.cpu.kernels.panels import Side, pack_panel, panel_bytes
from upfold.backends.cpu.llvm.emitter import FLOAT
from upfold.backends.cpu.lowering.basic import shift_stage
from upfold.backends.cpu.lowering.tiles import MANY_ROWS, best_tile, tile_cycles
from upfold.backends.cpu.stage import SAME_BOX, Call, Input, Stage
from upfold.backends.cpu.target import Target
from upfold.ir.dims import Sizes
from upfold.ir.graph import Node
from upfold.support.integers import ceil_div

# Terms in a panel. One of four vectors then takes 32 KiB, which the first cache holds, and sums stay short.
_DEPTH = 128
_SPARE_PITCH = 16 * FLOAT  # holds a term of every row of a tile


def dot_stage(node: Node, sizes: Sizes, target: Target) -> Stage:
    (a, b), y = node.inputs, node.output
    depth, columns = (max(size, 1) for size in sizes.shape(b.shape[-2:]))
    rows = min(max(sizes[y.shape[-2]], 1), MANY_ROWS) if isinstance(y.shape[-2], int) else MANY_ROWS
    tile = best_tile(1, _DEPTH, target.vectors(columns) * target.lanes, rows, Arithmetic.FLOATS, target)
    kernel = MatrixProduct(tile, tensor_axes(y.rank)[-2])

    def cycles(box: Box) -> float:
        rows = box[kernel.rows]
        panels = prod(box) / rows / box[X] * ceil_div(box[X], tile.columns)
        return panels * (
            2 * depth * tile.vectors + ceil_div(rows, tile.rows) * tile_cycles(tile, depth, target)
        )

    stage = Stage(
        f"matrix product, tile {tile}",
        (Input(a), Input(b)),
        lambda: [Call(kernel)],
        cycles,
        NCHW,
        dtype="float32",  # the output holds partial sums
        workspace=lambda box, aligned: (
            2 * panel_bytes(_DEPTH, max(tile.step_bytes, _SPARE_PITCH), tile.lanes)
        ),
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
        panel, spare = (
            arguments.workspace,
            arguments.workspace + panel_bytes(_DEPTH, tile.step_bytes, k.lanes),
        )
        with (
            output.positions([axis for axis in AXES if axis not in (rows, X)]) as batch,
            k.repeat(output.lo[X], output.hi[X], tile.columns) as column,
            k.repeat(0, a.hi[X], _DEPTH) as first,  # once even without any term
        ):
            terms, width = (a.hi[X] - first).at_most(_DEPTH), (output.hi[X] - column).at_most(tile.columns)
            sides = Side(terms, b.stride[rows]), Side(width, b.stride[X])
            pack_panel(b, b.address_at(batch | {rows: first, X: column}), *sides, panel, tile.step_bytes)
            with k.repeat(output.lo[rows], output.hi[rows], tile.rows) as row:
                places = [batch | {rows: (row + i).at_most(output.hi[rows] - 1)} for i in range(tile.rows)]
                sources, stride = [a.address_at(place | {X: first}) for place in places], a.stride[X]
                if a.dtype != "float32":
                    height = (output.hi[rows] - row).at_most(tile.rows)
                    pack_panel(
                        a, sources[0], Side(terms, stride), Side(height, a.stride[rows]), spare, _SPARE_PITCH
                    )
                    sources, stride = [spare + i * FLOAT for i in range(tile.rows)], k.integer(_SPARE_PITCH)
                sums = [k.constant(0)] * tile.sum_count
                tile.accumulate_strided(k, sums, sources, terms, stride, panel)
                for i, vectors in enumerate(tile.finish(sums)):
                    with k.when(row + i < output.hi[rows]):
                        target = output.address_at(places[i] | {X: column})
                        for v, vector in enumerate(vectors):
                            address, count = target + v * k.lanes * FLOAT, width - v * k.lanes
                            earlier = k.load(address, k.select(first > 0, count, k.integer(0)))
                            k.store(address, earlier + vector, count)
