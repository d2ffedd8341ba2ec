"""Convolution as an implicit matrix product, with tiles in local memory and in registers.

Positions are numbered through all rows and pictures, so tiles fit any size. With runs of taps, each row has
a halo of extra positions at its end, and a tile's last rows only serve as the halo of those before.
"""

from collections.abc import Sequence

from upfold.backends.axes import SPATIAL, N
from upfold.backends.derived import Derived
from upfold.backends.gpu.codegen.memory import WORD, Memory
from upfold.backends.gpu.codegen.values import Term, Value, as_value, call, vector
from upfold.backends.gpu.kernels.matrix import Matrix
from upfold.backends.gpu.kernels.microkernels import (
    UNIT_WORDS,
    Microkernel,
    MultiplyAdds,
    TensorCores,
    Tiling,
)
from upfold.backends.gpu.kernels.packing import block_tables, pack_weights
from upfold.backends.gpu.kernels.product_store import TileStore
from upfold.backends.gpu.kernels.staging import Depth, InputLoader, Landing, WeightLoader
from upfold.backends.gpu.kernels.tensors import Finish, Position, Tensor
from upfold.backends.gpu.kernels.windows import shifts
from upfold.ir.ops.conv import Filter
from upfold.support.integers import ceil_div


def local_bytes(matrix: Matrix, tiling: Tiling, wide: bool) -> int:
    return _tile_words(matrix, tiling) * WORD + tiling.rows * 4 * (8 if wide else 4)


def _tile_words(matrix: Matrix, tiling: Tiling) -> int:
    return max(
        tiling.stages * tiling.stage_words(matrix), tiling.slab_rows(matrix) * tiling.sum_pitch(matrix)
    )


def product(matrix: Matrix, tiling: Tiling, conv: Filter, source: Tensor, finish: Finish) -> None:
    k, output = source.k, finish.output
    packed = source.setting.detach(Derived(pack_weights, (matrix, *conv.values)))
    tables = Derived(block_tables, (matrix, k.index_dtype))
    shift, made = shifts(conv.op, source), tiling.rows - matrix.halo
    grid = [
        k.derived(_positions, matrix, axis, output.extent[SPATIAL[axis]], shift.output[axis])
        for axis in range(3)
    ]
    row_tiles = k.blocks(k.count(output.extent[N], *grid), made)
    (row_tile, group, column_tile), thread = k.work_groups(
        [row_tiles, matrix.op.groups, ceil_div(matrix.columns, tiling.columns)], tiling.threads(matrix)
    )
    column = k.let(column_tile * tiling.columns)
    block = column // matrix.block_columns
    blocks, chunks = (Memory.bound(k, (tables, name), k.index_dtype) for name in ("blocks", "chunks"))
    span, last_phases = (k.let(blocks.load_indices(block * 2 + i)) for i in (0, 1))

    # Each block starts at the first position that has an output in it.
    firsts = [
        k.keep((shift.output[axis] + (stride - 1) - last_phases.lane(axis)) // stride)
        if stride > 1
        else shift.output[axis]
        for axis, stride in enumerate(matrix.strides)
    ]
    places = Memory(k, k.local_words(tiling.rows * (8 if k.wide else 4)), "uint32")
    with k.loop(thread, tiling.rows, tiling.threads(matrix)) as row:
        n, *place = k.split(row_tile * made + row, [output.extent[N], *grid])
        lanes = [as_value(index) for index in (n, *(a + b for a, b in zip(place, firsts, strict=True)))]
        k.set(places.load_indices(row), vector("index", lanes))
    k.barrier()

    def corner(row: Term) -> Position:
        place = k.let(places.load_indices(row))
        along = zip(SPATIAL, matrix.op.phases, shift.input, strict=True)
        spatial = [k.let(place.lane(axis) * phases[0].in_step - before) for axis, phases, before in along]
        return [place.lane(N), *spatial, group * matrix.depth]

    inputs = InputLoader(matrix, tiling, source, thread, corner, Depth(matrix, span, chunks))
    first_unit = group * sum(map(matrix.padded_units, matrix.blocks)) + span.lane(0)
    unit_words = matrix.lines * matrix.block_columns * UNIT_WORDS
    words = Memory.bound(k, (packed, "weights"), "uint32").at(first_unit * unit_words)
    weights = WeightLoader(matrix, tiling, thread, words, column % matrix.block_columns)
    microkernel: Microkernel = (
        TensorCores(k, matrix, tiling, thread, matrix.op.integer and matrix.has_factors)
        if matrix.for_tensor_cores
        else MultiplyAdds(k, matrix, tiling, thread)
    )
    room, steps = _tile_words(matrix, tiling), k.let((span.lane(1) + tiling.units - 1) // tiling.units)
    memory = Memory(k, k.local_words(room), "uint32")
    _multiply(matrix, tiling, microkernel, (inputs, weights), memory, steps)
    store = TileStore(matrix, tiling, (source, finish, shift, packed), places, (group, column), thread, room)
    store.write(microkernel, memory)


def _positions(matrix: Matrix, axis: int, size: int, shift: int) -> int:
    """Along one axis, enough for every block, with the halo."""
    stride = matrix.strides[axis]
    ends = {(block.first_phases[axis], block.last_phases[axis]) for block in matrix.blocks}
    count = max((size - 1 + shift - first) // stride + (last - shift) // stride + 1 for first, last in ends)
    return max(count, 1) + (matrix.halo if axis == 2 else 0)


def _multiply(
    matrix: Matrix,
    tiling: Tiling,
    microkernel: Microkernel,
    loaders: Sequence[InputLoader | WeightLoader],
    memory: Memory,
    steps: Value,
) -> None:
    k, ahead, copies = memory.k, tiling.stages - 1, memory.k.target.dialect.has_tensor_cores

    def stage(step: Term) -> Memory:
        return memory.at(step % tiling.stages * tiling.stage_words(matrix))

    def start(step: Term) -> list[Landing]:
        landings = [each for loader in loaders for each in loader.start(stage(step), k.check(steps > step))]
        if copies:
            k.statement("end_copy_group()")
        return landings

    def arrive(pending: int) -> None:
        if copies:
            k.statement(call("await_copy_groups", "void", pending))
        k.barrier()

    totals = [k.variable(zero) for zero in microkernel.sums] if matrix.sums_in_pieces else []
    piece_steps = max(matrix.piece_units // tiling.units, 1)
    with k.loop(0, ahead) as step:
        for land in start(step):
            land()
    with k.loop(0, steps) as step:
        arrive(ahead - 1)
        landings = start(step + ahead)
        microkernel.add_step(stage(step))
        for land in landings:
            land()
        if totals:
            with k.when(as_value(step % piece_steps).equals(piece_steps - 1)):
                for total, part in zip(totals, microkernel.sums, strict=True):
                    k.set(total, total + part)
                    k.set(part, 0)
    for total, part in zip(totals, microkernel.sums, strict=False):
        k.set(part, total + part)
    arrive(0)
