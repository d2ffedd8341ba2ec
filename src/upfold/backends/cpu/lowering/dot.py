"""A matrix product of two tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

from upfold.backends.axes import AXES, NCHW, Box, X, tensor_axes
from upfold.backends.cpu.kernels.arithmetic import Arithmetic
from upfold.backends.cpu.kernels.integer_dot import IntegerProduct
from upfold.backends.cpu.kernels.kernel import View
from upfold.backends.cpu.kernels.panels import Side, pack_panel
from upfold.backends.cpu.kernels.tensor_product import PANEL_WORDS, SPARE_PITCH, TensorProduct
from upfold.backends.cpu.llvm.emitter import FLOAT
from upfold.backends.cpu.llvm.values import Float, Int, Pointer
from upfold.backends.cpu.lowering.basic import shift_stage
from upfold.backends.cpu.lowering.tiles import MANY_ROWS, best_tile, tile_cycles
from upfold.backends.cpu.stage import SAME_BOX, Call, Input, Stage
from upfold.backends.cpu.target import Target
from upfold.ir.dims import Sizes
from upfold.ir.graph import Node
from upfold.support.integers import ceil_div


def dot_stage(node: Node, sizes: Sizes, target: Target) -> Stage:
    (a, b), y = node.inputs, node.output
    depth, columns = (max(size, 1) for size in sizes.shape(b.shape[-2:]))
    kind = IntegerProduct if a.dtype == "int16" else MatrixProduct
    depth = kind.arithmetic.words(depth)
    rows = min(max(sizes[y.shape[-2]], 1), MANY_ROWS) if isinstance(y.shape[-2], int) else MANY_ROWS
    tile = best_tile(1, PANEL_WORDS, target.vectors(columns) * target.lanes, rows, kind.arithmetic, target)
    kernel = kind(tile, tensor_axes(y.rank)[-2])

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
        dtype=kind.arithmetic.sum_dtype,  # the output holds partial sums
        workspace=lambda box, aligned: kernel.workspace,
        unit=tuple({X: tile.columns, kernel.rows: tile.rows}.get(axis, 1) for axis in AXES),
    )
    if y.dtype == stage.dtype:
        return stage
    return shift_stage(Input(replace(stage, edges=y), SAME_BOX), NCHW, target)


@dataclass(frozen=True)
class MatrixProduct(TensorProduct):
    arithmetic = Arithmetic.FLOATS

    def pack(self, b: View, start: Pointer, steps: Side, columns: Side, panel: Pointer) -> None:
        pack_panel(b, start, steps, columns, panel, self.tile.step_bytes)

    def sums(
        self, a: View, rows: Sequence[Pointer], terms: Int, height: Int, panel: Pointer, spare: Pointer
    ) -> list[Float]:
        k, stride = a.k, a.stride[X]
        if a.dtype != "float32":
            pack_panel(a, rows[0], Side(terms, stride), Side(height, a.stride[self.rows]), spare, SPARE_PITCH)
            rows, stride = [spare + i * FLOAT for i in range(len(rows))], k.integer(SPARE_PITCH)
        sums = [k.constant(0)] * self.tile.sum_count
        self.tile.accumulate_strided(k, sums, rows, terms, stride, panel)
        return sums
