"""Convolution as an implicit matrix product, with tiles in local memory and in registers.

Positions are numbered through all rows and pictures, so tiles fit any size. With runs of taps, each row has
a halo of extra positions at its end, and a tile's last rows only serve as the halo of those before.
"""

from collections.abc import Sequence
from math import prod

from upfold.backends.axes import SPATIAL, N
from upfold.backends.derived import Derived
from upfold.backends.gpu.codegen.builder import Builder
from upfold.backends.gpu.codegen.memory import WORD, Memory
from upfold.backends.gpu.codegen.values import Term, Value, as_value, vector
from upfold.backends.gpu.executable import Tables
from upfold.backends.gpu.kernels.local_store import LocalStore
from upfold.backends.gpu.kernels.matrix import Matrix
from upfold.backends.gpu.kernels.microkernels import (
    UNIT_WORDS,
    Microkernel,
    MultiplyAdds,
    TensorCores,
    Tiling,
    Warpgroups,
)
from upfold.backends.gpu.kernels.packing import block_tables, pack_weights
from upfold.backends.gpu.kernels.pipeline import Pipeline
from upfold.backends.gpu.kernels.product_store import Tile, TileStore
from upfold.backends.gpu.kernels.register_store import RegisterStore
from upfold.backends.gpu.kernels.staging import (
    SIGNAL_WORDS,
    BulkWeightLoader,
    Depth,
    InputLoader,
    Span,
    WeightLoader,
)
from upfold.backends.gpu.kernels.tensors import Finish, Position, Tensor
from upfold.backends.gpu.kernels.windows import shifts
from upfold.backends.gpu.target import Target
from upfold.ir.ops.conv import Filter

# Of a compute unit.
REGISTERS, LOCAL_BYTES = 1 << 16, 220_000
_OTHER_REGISTERS = 56  # of a work-item, beside its sums: addresses, and a few rows of an epilogue
_FEW_SUMS = 32


def local_bytes(matrix: Matrix, tiling: Tiling, wide: bool) -> int:
    return (
        _tile_words(matrix, tiling) + tiling.rows * (8 if wide else 4) + SIGNAL_WORDS * (tiling.stages + 1)
    ) * WORD


def _tile_words(matrix: Matrix, tiling: Tiling) -> int:
    leaving = tiling.rows if matrix.shares > 1 else 0 if matrix.lane_run else tiling.slab_rows(matrix)
    return max(tiling.held_stages(matrix) * tiling.stage_words(matrix), leaving * tiling.sum_pitch(matrix))


def resident_groups(matrix: Matrix, tiling: Tiling, target: Target) -> int:
    """How many work-groups should fit a compute unit."""
    registers = (
        tiling.sums(matrix)
        + int(tiling.staged(matrix))
        + _OTHER_REGISTERS
        + (0 if tiling.warpgroups else sum(tiling.part) // 2)
    )
    # OpenCL tells only what one work-group may have.
    by_memory = (target.local_bytes if target.capability else LOCAL_BYTES) // (
        local_bytes(matrix, tiling, False) + 512
    )
    return max(min(REGISTERS // (registers * tiling.threads(matrix)), by_memory), 1)


def product(matrix: Matrix, tiling: Tiling, conv: Filter, source: Tensor, finish: Finish) -> None:
    k, output, threads = source.k, finish.output, tiling.threads(matrix)
    packed = source.setting.detach(Derived(pack_weights, (matrix, *conv.values)))
    tables = Derived(block_tables, (matrix, k.index_dtype))
    shift, made = shifts(conv.op, source), tiling.rows - matrix.halo
    grid = [
        k.derived(_positions, matrix, axis, output.extent[SPATIAL[axis]], shift.output[axis])
        for axis in range(3)
    ]
    tiles = [k.blocks(k.count(output.extent[N], *grid), made), matrix.op.groups, len(matrix.blocks)]
    resident = resident_groups(matrix, tiling, k.target) if matrix.for_tensor_cores else 0
    (row_tile, group, block, share), thread = k.work_groups(
        [*tiles, matrix.shares], threads, matrix.shares, resident
    )
    room = _tile_words(matrix, tiling)
    memory = Memory(k, k.local_words(room), "uint32")

    first_unit, span, last_phases = _block(k, matrix, tables, block)
    steps = k.keep((span.units + (tiling.units * matrix.shares - 1)) // (tiling.units * matrix.shares))
    own_unit = k.keep(share * steps * tiling.units)
    first_unit += group * sum(map(matrix.padded_units, matrix.blocks)) + own_unit
    words = Memory.bound(k, (packed, "weights"), "uint32")
    weights = (BulkWeightLoader if k.target.dialect.has_clusters else WeightLoader)(
        matrix, tiling, thread, words.at(first_unit * (matrix.lines * tiling.columns * UNIT_WORDS))
    )
    pipeline = Pipeline(matrix, tiling, memory, steps, weights, resident == 1)

    # Each block starts at the first position that has an output in it.
    firsts = [
        k.keep((before + (stride - 1) - phase) // stride) if stride > 1 else before
        for before, stride, phase in zip(shift.output, matrix.strides, last_phases, strict=True)
    ]
    places = Memory(k, k.local_words(tiling.rows * (8 if k.wide else 4)), "uint32")
    with k.loop(thread, tiling.rows, threads) as row:
        n, *place = k.split(row_tile * made + row, [output.extent[N], *grid])
        lanes = [as_value(index) for index in (n, *(a + b for a, b in zip(place, firsts, strict=True)))]
        k.set(places.load_indices(row), vector("index", lanes))
    k.barrier()

    def corner(row: Term) -> Position:
        place = k.let(places.load_indices(row))
        along = zip(SPATIAL, matrix.op.phases, shift.input, strict=True)
        spatial = [k.let(place.lane(axis) * phases[0].in_step - before) for axis, phases, before in along]
        return [place.lane(N), *spatial, group * matrix.depth]

    depth = Depth(matrix, span, Memory.bound(k, (tables, "chunks"), k.index_dtype), own_unit)
    inputs = InputLoader(matrix, tiling, source, thread, corner, depth)
    microkernel = _microkernel(k, matrix, tiling, thread)
    tile = Tile(matrix, tiling, source, finish, shift, packed, places, group, k.keep(block * tiling.columns))

    def make_store() -> TileStore:
        if matrix.lane_run and not isinstance(microkernel, MultiplyAdds):
            return RegisterStore(tile, microkernel.fragments())
        return LocalStore(tile, microkernel, thread, share, memory, room)

    # It loads the biases. That takes no time while earlier kernels still run, but registers.
    store = make_store() if tiling.sums(matrix) <= _FEW_SUMS else None
    pipeline.multiply(inputs, microkernel)
    store = store or make_store()
    if isinstance(microkernel, Warpgroups):
        microkernel.finish()
    store.write()


def _block(k: Builder, matrix: Matrix, tables: Tables, block: Term) -> tuple[Term, Span, Sequence[Term]]:
    """Its first unit, its span and its last phases."""
    if matrix.has_equal_blocks:
        each = matrix.blocks[0]
        span = Span(matrix.unit_count(each), 0, prod(map(len, each.starts)))
        return block * matrix.padded_units(each), span, each.last_phases
    blocks = Memory.bound(k, (tables, "blocks"), k.index_dtype)
    counts, phases = (k.let(blocks.load_indices(block * 2 + i)) for i in (0, 1))
    return counts.lane(0), Span(*map(counts.lane, (1, 2, 3))), [phases.lane(axis) for axis in range(3)]


def _microkernel(k: Builder, matrix: Matrix, tiling: Tiling, thread: Value) -> Microkernel:
    if tiling.warpgroups:
        return Warpgroups(k, matrix, tiling, thread)
    if matrix.for_tensor_cores:
        return TensorCores(k, matrix, tiling, thread, matrix.op.integer and matrix.has_factors)
    return MultiplyAdds(k, matrix, tiling, thread)


def _positions(matrix: Matrix, axis: int, size: int, shift: int) -> int:
    """Along one axis, enough for every block, with the halo."""
    stride = matrix.strides[axis]
    ends = {(block.first_phases[axis], block.last_phases[axis]) for block in matrix.blocks}
    count = max((size - 1 + shift - first) // stride + (last - shift) // stride + 1 for first, last in ends)
    return max(count, 1) + (matrix.halo if axis == 2 else 0)
