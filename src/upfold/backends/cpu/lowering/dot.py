"""A matrix product of two tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

from upfold.backends.axes import AXES, NCHW, Box, X, tensor_axes
from upfold.backends.cpu.kernels.arithmetic import Arithmetic
from upfold.backends.cpu.kernels.integer_dot import IntegerProduct
from upfold.backends.cpu.kernels.kernel import View
from upfold.backends.cpu.kernels.panels import Side, pack_panel
from upfold.backends.cpu.kernels.rounded_dot import RoundedProduct
from upfold.backends.cpu.kernels.tensor_product import PANEL_WORDS, SPARE_PITCH, BlockRecord, TensorProduct
from upfold.backends.cpu.llvm.emitter import FLOAT
from upfold.backends.cpu.llvm.values import Float, Int, Pointer
from upfold.backends.cpu.lowering.basic import shift_stage
from upfold.backends.cpu.lowering.tiles import MANY_ROWS, best_tile, tile_cycles
from upfold.backends.cpu.stage import SAME_BOX, Call, Input, Stage
from upfold.backends.cpu.target import Target
from upfold.backends.guards import Specializer
from upfold.ir.dims import less
from upfold.ir.graph import Node
from upfold.support.integers import ceil_div

_ROW_CYCLES = 20  # to start on a row of the second input, so that boxes stay wide
_FEW_WORDS = 8  # rows that the prefetcher follows at once
# Along any side. It also keeps float32 for coordinates and angles, which are products of little depth.
_FEW_TO_ROUND = 47


def _rounds(node: Node, specializer: Specializer, target: Target) -> bool:
    """Whether bfloat16 is permitted, and pays for its copies. A constant may be an exact filter."""
    a, b = node.inputs
    permitted = target.precision == "bfloat16" and target.isa.bfloat16_dots
    if not permitted or a.is_known or b.is_known or a.is_integer:
        return False
    return all(specializer.assume(less(_FEW_TO_ROUND, size)) for size in (a.shape[-2], *b.shape[-2:]))


def dot_stage(node: Node, specializer: Specializer, in_rows: bool, target: Target) -> Stage:
    """`in_rows` says that the second input's columns are neighbours in memory."""
    (a, b), y, sizes = node.inputs, node.output, specializer.sizes
    rounds = _rounds(node, specializer, target)
    depth, columns = (max(size, 1) for size in sizes.shape(b.shape[-2:]))
    kind = IntegerProduct if a.dtype == "int16" else RoundedProduct if rounds else MatrixProduct
    depth = kind.arithmetic.words(depth)
    rows = min(max(sizes[y.shape[-2]], 1), MANY_ROWS) if isinstance(y.shape[-2], int) else MANY_ROWS
    if rows <= target.isa.registers and not isinstance(b.shape[-1], int):
        columns = MANY_ROWS  # at every size, since the blocks of the sums may follow from it
    tile = best_tile(1, PANEL_WORDS, target.vectors(columns) * target.lanes, rows, kind.arithmetic, target)
    words, size = (
        min(depth, PANEL_WORDS) if isinstance(b.shape[-2], int) else PANEL_WORDS,
        target.l2_bytes // 4,
    )
    if rows <= tile.rows:
        # The second input is then used once, so it is read in the order in which it lies.
        words, size = (words if columns <= 2 * tile.columns else _FEW_WORDS, size) if in_rows else (words, 0)
        tile = tile if in_rows else replace(tile, columns=target.lanes)
    panels = max(size // (max(words, target.lanes) * tile.step_bytes), 1)
    kernel = kind(tile, tensor_axes(y.rank)[-2])

    def cycles(box: Box) -> float:
        matrices, across = prod(box) / box[kernel.rows] / box[X], ceil_div(box[X], tile.columns)
        tiles = ceil_div(box[kernel.rows], tile.rows) * tile_cycles(tile, depth, target)
        return matrices * (across * (2 * depth * tile.vectors + tiles) + in_rows * depth * _ROW_CYCLES)

    stage = Stage(
        f"matrix product, tile {tile}",
        (Input(a), Input(b)),
        lambda: [Call(kernel, BlockRecord.words(depth=words, panels=panels))],
        cycles,
        NCHW,
        dtype=kind.arithmetic.sum_dtype,  # the output holds partial sums
        workspace=lambda box, aligned: kernel.workspace(words, panels),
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
