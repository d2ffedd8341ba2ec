"""A matrix product of two tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod

from upfold.backends.axes import AXES, NCHW, Box, X, tensor_axes
from upfold.backends.cpu.isa.features import matrix_unit_is_refused
from upfold.backends.cpu.kernels.arithmetic import Arithmetic
from upfold.backends.cpu.kernels.dot import DotTile
from upfold.backends.cpu.kernels.integer_dot import IntegerProduct
from upfold.backends.cpu.kernels.kernel import View
from upfold.backends.cpu.kernels.long_sums import LONGEST_PLAIN_SUM
from upfold.backends.cpu.kernels.matrix_dot import MatrixUnitProduct
from upfold.backends.cpu.kernels.narrow_dot import COLUMNS, NarrowProduct
from upfold.backends.cpu.kernels.panels import Matrix, pack_panel
from upfold.backends.cpu.kernels.rounded_dot import RoundedProduct
from upfold.backends.cpu.kernels.tensor_product import PANEL_WORDS, SPARE_PITCH, BlockRecord, TensorProduct
from upfold.backends.cpu.llvm.emitter import FLOAT
from upfold.backends.cpu.llvm.values import Float, Pointer
from upfold.backends.cpu.lowering.basic import shift_stage
from upfold.backends.cpu.lowering.matrix import BLOCK_PRODUCT_CYCLES
from upfold.backends.cpu.lowering.tiles import MANY_ROWS, best_tile, tile_cycles
from upfold.backends.cpu.stage import SAME_BOX, Call, Input, Stage, along
from upfold.backends.cpu.target import Target
from upfold.backends.guards import Specializer
from upfold.ir.dims import Size, less
from upfold.ir.graph import Node
from upfold.support.integers import ceil_div

_ROW_CYCLES = 20  # to start on a row of the second input, so that boxes stay wide
_STORE_CYCLES, _SPLIT_CYCLES = 8, 6  # roughly, for two vectors: of sums, and of each part of an operand
_FEW_ROWS = 4
_FEW_WORDS = 8  # rows that the prefetcher follows at once
# Along any side. It also keeps float32 for coordinates and angles, which are products of little depth.
_FEWEST_ROUNDED, _FEWEST_SPLIT = 48, 128


def _is_large(node: Node, specializer: Specializer, least: int) -> bool:
    """Whether copies in bfloat16 pay. A constant may be an exact filter, and stays as it is."""
    a, b = node.inputs
    if a.is_known or b.is_known or a.is_integer:
        return False
    return all(specializer.assume(less(least - 1, size)) for size in (a.shape[-2], *b.shape[-2:]))


def dot_stage(
    node: Node, specializer: Specializer, strides: Sequence[Sequence[Size]], target: Target
) -> Stage:
    """`strides` are those of the two inputs."""
    if strides[0][-1] == 1 and strides[1][-2] == 1 and _is_narrow(node, target):
        return _narrow_stage(node, target)
    rounds, y = target.precision == "bfloat16", node.output
    splits = target.isa.matrix_unit and (rounds or not target.exact)
    if (
        splits
        and _is_large(node, specializer, _FEWEST_ROUNDED if rounds else _FEWEST_SPLIT)
        and not matrix_unit_is_refused()
    ):
        # With two parts, operands of one size would all round alike, and err by up to 3e-5.
        stage = _matrix_unit_stage(node, specializer, 1 if rounds else 3, target)
    else:
        rounds = rounds and target.isa.bfloat16_dots and _is_large(node, specializer, _FEWEST_ROUNDED)
        stage = _vector_stage(node, specializer, strides[1][-1] == 1, rounds, target)
    if y.dtype == stage.dtype:
        return stage
    return shift_stage(Input(replace(stage, edges=y), SAME_BOX), NCHW, target)


def _is_narrow(node: Node, target: Target) -> bool:
    """Whether to pack the second input would take longer than to use it."""
    a, (rows, depth) = node.inputs[0], node.inputs[0].shape[-2:]
    if a.is_integer or not isinstance(rows, int) or not isinstance(depth, int):
        return False
    return rows <= _FEW_ROWS and target.lanes <= 2 * depth <= 2 * LONGEST_PLAIN_SUM * target.lanes


def _narrow_stage(node: Node, target: Target) -> Stage:
    kernel, depth = NarrowProduct(tensor_axes(node.output.rank)[-2]), node.inputs[0].shape[-1]
    assert isinstance(depth, int)
    return Stage(
        "matrix product along the depth",
        tuple(map(Input, node.inputs)),
        lambda: [Call(kernel)],
        lambda box: prod(box) * (1.5 * target.vectors(depth) + 3),
        NCHW,
        dtype=node.output.dtype,
        unit=along(X, COLUMNS),
    )


def _matrix_unit_stage(node: Node, specializer: Specializer, parts: int, target: Target) -> Stage:
    side, depth = 2 * target.lanes, specializer.sizes[node.inputs[0].shape[-1]]
    tile = DotTile(side, side, 1, target.isa, Arithmetic.FLOATS)
    kernel = MatrixUnitProduct(tile, tensor_axes(node.output.rank)[-2], parts)
    panels = target.l2_bytes // 4 // (PANEL_WORDS * kernel.step_bytes)
    per_tile = ceil_div(depth, side) * parts * (parts + 1) // 2 * BLOCK_PRODUCT_CYCLES
    per_tile += ceil_div(depth, PANEL_WORDS) * side * _STORE_CYCLES

    def cycles(box: Box) -> float:
        down, across = ceil_div(box[kernel.rows], side), ceil_div(box[X], side)
        copying = (across + down * ceil_div(across, panels)) * depth * _SPLIT_CYCLES * parts
        return prod(box) / box[kernel.rows] / box[X] * (down * across * per_tile + copying)

    return _stage(
        node, f"matrix product on the matrix unit, tile {tile}", kernel, PANEL_WORDS, panels, cycles
    )


def _vector_stage(node: Node, specializer: Specializer, in_rows: bool, rounds: bool, target: Target) -> Stage:
    (a, b), y, sizes = node.inputs, node.output, specializer.sizes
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

    return _stage(node, f"matrix product, tile {tile}", kernel, words, panels, cycles)


def _stage(
    node: Node,
    description: str,
    kernel: TensorProduct,
    words: int,
    panels: int,
    cycles: Callable[[Box], float],
) -> Stage:
    return Stage(
        description,
        tuple(map(Input, node.inputs)),
        lambda: [Call(kernel, BlockRecord.words(depth=words, panels=panels))],
        cycles,
        NCHW,
        dtype=kernel.arithmetic.sum_dtype,  # the output holds partial sums
        workspace=lambda box, aligned: kernel.workspace(words, panels),
        unit=tuple({X: kernel.tile.columns, kernel.rows: kernel.tile.rows}.get(axis, 1) for axis in AXES),
    )


@dataclass(frozen=True)
class MatrixProduct(TensorProduct):
    arithmetic = Arithmetic.FLOATS

    def pack(self, b: View, columns: Matrix, panel: Pointer, spare: Pointer) -> None:
        pack_panel(b, *columns, panel, self.tile.step_bytes)

    def sums(self, a: View, rows: Matrix, panel: Pointer, spare: Pointer) -> list[Float]:
        k, starts, (terms, stride) = a.k, rows.row_starts(self.tile.rows), rows.words
        if a.dtype != "float32":
            pack_panel(a, rows.start, rows.words, rows.rows, spare, SPARE_PITCH)
            starts, stride = [spare + i * FLOAT for i in range(self.tile.rows)], k.integer(SPARE_PITCH)
        sums = [k.constant(0)] * self.tile.sum_count
        self.tile.accumulate_strided(k, sums, starts, terms, stride, panel)
        return sums
