"""About how many cycles a matrix product takes.

A compute unit is held up either by the work of all its work-groups, or by the waits of each in turn.
"""

from math import hypot, prod
from typing import NamedTuple

from upfold.backends.gpu.kernels.matrix import Matrix
from upfold.backends.gpu.kernels.microkernels import WARPGROUP_ROWS, Tiling
from upfold.backends.gpu.kernels.product import LOCAL_BYTES, REGISTERS, local_bytes, resident_groups
from upfold.backends.gpu.lowering.problem import Problem
from upfold.support.integers import ceil_div

_IN_CLUSTERS = 0.91  # the share of the compute units that large clusters can use, as none spans two sections
_LAST_WAVE = 0.7  # of its time that a wave takes however few work-groups are left for it


class _Cycles(NamedTuple):
    """Fitted to timings of float16 and TF32 layers on an H200 and an H100. A unit is 16 bytes of depth."""

    # Work for each unit:
    warpgroup_product: float = 0.0021  # of a row and a column
    warp_product: float = 0.0051
    local_read: float = 0.099
    local_write: float = 0.076
    input: float = 0.24
    weight: float = 0.092
    short_row: float = 0.49  # for each row in a step, since a copy takes whole lines
    piece: float = 0.02  # of an input that goes through registers
    planar_piece: float = 0.051
    step: float = 49
    # Work at the ends:
    row: float = 1.1
    total: float = 0.096  # through local memory
    store: float = 0.25
    planar_store: float = 0.18
    byte: float = 0.018
    shared_total: float = 0.36
    register_store: float = 0.15
    instruction: float = 0.008  # of an epilogue
    # Waits:
    launch: float = 2300
    start: float = 830
    fetch: float = 480
    staged_fetch: float = 130
    barrier: float = 150
    warp_barrier: float = 170
    own_product: float = 7.5
    own_total: float = 2
    own_store: float = 41
    own_instruction: float = 0.8
    peer: float = 210


_CYCLES = _Cycles()


def cycles(problem: Problem, matrix: Matrix, tiling: Tiling) -> float:
    lengths = [ceil_div(units, tiling.units * matrix.shares) for units in matrix.unit_counts]
    positions = problem.pixels / prod(matrix.strides) * (1 + matrix.halo * matrix.strides[2] / problem.width)
    groups = -(-positions // (tiling.rows - matrix.halo)) * matrix.op.groups * len(lengths) * matrix.shares
    turns = -(-groups // (problem.target.compute_units * (_IN_CLUSTERS if matrix.shares > 2 else 1)))
    steps = sum(lengths) / len(lengths)
    if not matrix.for_tensor_cores:
        return turns * _with_multiply_adds(matrix, tiling, steps)
    resident = resident_groups(matrix, tiling, problem.target)
    # Blocks of unequal depth even out only over several turns.
    longest = steps + (max(lengths) - steps) / -(-turns // resident)
    return _on_tensor_cores(matrix, tiling, problem.epilogue, turns, resident, (steps, longest))


def _on_tensor_cores(
    matrix: Matrix, tiling: Tiling, epilogue: int, turns: float, resident: int, steps: tuple[float, float]
) -> float:
    """`steps` are those of the usual work-group, and of the one that ends last."""
    c, rows, columns, units = _CYCLES, tiling.rows, tiling.columns, tiling.units
    down, across = tiling.part if tiling.turned or not tiling.warpgroups else (WARPGROUP_ROWS, columns)
    area, weights, is_shared = rows * columns, columns * matrix.lines, matrix.shares > 1
    products = units * area * matrix.lines * (c.warpgroup_product if tiling.warpgroups else c.warp_product)
    reads = area * (matrix.lines / down + matrix.run / across)
    local = units * (reads * c.local_read + (rows + weights) * c.local_write)
    fetched = units * (rows * c.input + weights * c.weight) + rows * c.short_row
    pieces = units * rows * matrix.loads * (c.planar_piece if matrix.planar else c.piece)
    step = _larger(products, local, fetched) + pieces + c.step

    outputs = rows * matrix.columns / len(matrix.blocks) / matrix.shares
    stores = outputs / (matrix.lane_run or (1 if matrix.planar else matrix.store_lanes))
    totals = 0 if matrix.lane_run else area
    store = c.register_store if matrix.lane_run else c.planar_store if matrix.planar else c.store
    ends = rows * c.row + totals * (c.shared_total if is_shared else c.total) + stores * store
    ends += outputs * (16 / matrix.unit * c.byte + epilogue * c.instruction)

    threads = tiling.threads(matrix)
    by_warps = c.warp_barrier + units * area * matrix.lines / threads / 64 * c.own_product
    fetch = c.staged_fetch + step if pieces else c.fetch / (tiling.stages - 1)
    own_step = _larger(step + (c.barrier if tiling.warpgroups else by_warps), fetch)
    leaving = totals * c.own_total + stores * c.own_store + outputs * epilogue * c.own_instruction
    own_ends = c.start + leaving / threads + c.peer * matrix.shares * is_shared
    waves = _LAST_WAVE * -(-turns // resident) + (1 - _LAST_WAVE) * max(turns / resident, 1)
    return c.launch + hypot(turns * (steps[0] * step + ends), waves * (steps[1] * own_step + own_ends))


def _larger(*times: float) -> float:
    """Of things that overlap, though never perfectly."""
    return float(sum(time**4 for time in times) ** 0.25)


def _with_multiply_adds(matrix: Matrix, tiling: Tiling, steps: float) -> float:
    """For one work-group. The factors were fitted on one H100."""
    rows, columns, (down, across) = tiling.rows, min(tiling.columns, matrix.columns), tiling.part
    registers = tiling.sums(matrix) + 4 * down + across + 0.8 * tiling.staged(matrix) + 24
    products = rows * columns * matrix.run * (0.04 + 0.048 * (1 / down + 1 / across))
    # Work-groups that share a compute unit fill each other's waits.
    by_registers = REGISTERS / min(registers, 255) / tiling.threads(matrix)
    groups = max(min(by_registers, LOCAL_BYTES / local_bytes(matrix, tiling, False)) // 1, 1)
    loading = rows * (0.18 + 0.46 / tiling.units + 0.046 * matrix.loads) + 0.155 * tiling.columns * matrix.run
    end = rows * (0.35 * columns + 3.2) + 300 / groups
    return steps * (tiling.units * (products + loading) + 42 / groups) + end
