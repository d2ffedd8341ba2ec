"""An exact matrix product of two computed tensors."""

from math import prod

from upfold.backends.axes import AXES, NCHW, Box, X, tensor_axes
from upfold.backends.cpu.kernels.arithmetic import Arithmetic
from upfold.backends.cpu.kernels.integer_dot import IntegerProduct
from upfold.backends.cpu.lowering.tiles import MANY_ROWS, best_tile, tile_cycles
from upfold.backends.cpu.stage import Call, Input, Stage
from upfold.backends.cpu.target import Target
from upfold.ir.dims import Sizes
from upfold.ir.graph import Node
from upfold.support.integers import ceil_div


def integer_dot_stage(node: Node, sizes: Sizes, target: Target) -> Stage:
    (a, b), y = node.inputs, node.output
    depth, columns = (max(size, 1) for size in sizes.shape(b.shape[-2:]))
    words, vectors = Arithmetic.PAIRS.words(depth), target.vectors(columns)
    # As runs of one word, which rules out folding.
    tile = best_tile(1, min(words, 128), vectors * target.lanes, MANY_ROWS, Arithmetic.PAIRS, target)
    kernel = IntegerProduct(tile, tensor_axes(y.rank)[-2])

    def cycles(box: Box) -> float:
        rows = box[kernel.rows]
        panels = prod(box) / rows / box[X] * ceil_div(box[X], tile.columns)
        packing = 4 * words * tile.vectors
        return panels * (packing + ceil_div(rows, tile.rows) * tile_cycles(tile, words, target))

    return Stage(
        f"matrix product, tile {tile}",
        (Input(a), Input(b)),
        lambda: [Call(kernel)],
        cycles,
        NCHW,
        workspace=lambda box, aligned: kernel.workspace,
        unit=tuple({X: tile.columns, kernel.rows: tile.rows}.get(axis, 1) for axis in AXES),
    )
