"""Tilings for convolutions as matrix products."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from math import gcd, prod

from upfold.backends.gpu.codegen.memory import HALVES
from upfold.backends.gpu.executable import Kernel
from upfold.backends.gpu.kernels.matrix import QUAD, Matrix
from upfold.backends.gpu.kernels.microkernels import Tiling
from upfold.backends.gpu.kernels.product import local_bytes, product
from upfold.backends.gpu.kernels.tensors import Finish, Setting, Tensor
from upfold.backends.gpu.lowering.problem import Problem
from upfold.backends.gpu.lowering.product_cost import cycles
from upfold.ir.graph import Node
from upfold.ir.ops.conv import Filter
from upfold.support.integers import ceil_div

# For each size of a part, the rows and columns of work-groups that are made of it.
_Shapes = dict[tuple[int, int], list[tuple[int, int]]]

_FOR_WARPS: _Shapes = {
    (64, 64): [(128, 128), (256, 64)],
    (64, 48): [(128, 96), (256, 48)],
    (64, 32): [(128, 128), (128, 64), (256, 64), (256, 32)],
    (32, 64): [(128, 64), (128, 128)],
    (32, 48): [(128, 48), (128, 96)],
    (32, 40): [(128, 80), (128, 40)],
    (32, 32): [(128, 64), (64, 64), (128, 32), (256, 32)],
    (32, 24): [(128, 24)],
    (64, 16): [(256, 16)],
    (32, 16): [(128, 16), (256, 16), (64, 32)],
    (64, 8): [(256, 8)],
    (32, 8): [(128, 8)],
    (16, 24): [(64, 24)],
    (16, 16): [(64, 16), (32, 32)],
    (16, 8): [(64, 8), (16, 32)],
}
_FOR_WARPGROUPS: _Shapes = {
    **{(64, n): [(64, n), (128, n)] for n in (8, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 256)},
    **{(128, n): [(128, n), (256, n)] for n in (8, 16, 32, 48, 64, 96, 128)},
}
_TURNED: _Shapes = {(128, 64): [(128, 64), (256, 64)], (256, 64): [(256, 64), (512, 64)]}
_FOR_MANY_REGISTERS: _Shapes = {
    (8, 12): [(128, 96), (256, 48)],
    (8, 8): [(128, 128), (128, 64), (256, 32)],
    (4, 12): [(256, 24), (256, 12)],
    (4, 8): [(128, 32), (256, 16), (256, 8)],
    (2, 12): [(256, 12)],
    (2, 4): [(256, 4), (64, 32), (64, 16)],
}
_THREADS_FOR_MANY_REGISTERS = 128  # the work-group of the narrowest tile above
_FOR_FEW_REGISTERS: _Shapes = {
    (4, 8): [(64, 64), (64, 32)],
    (4, 4): [(64, 32), (128, 16), (16, 16), (16, 4)],
    (2, 12): [(128, 12)],
    (2, 8): [(128, 8)],
    (2, 4): [(128, 4)],
}
# Split products take two registers for each sum.
_MOST_SPLIT_PART, _MOST_SPLIT_TILE = 64 * 32, 128 * 80
_MOST_STAGED = 32  # registers for the next step's inputs, beside the sums
_MOST_UNROLLED = 4096  # instructions of epilogues, which a store from the registers repeats for each sum
_NARROW_PART = 32  # columns; timings never favoured a warp with more over a warp group
_FEW_CHANNELS = 128  # the widest tile
_LONGEST_RUN, _LONGEST_HALO = 9, 18  # a run is unrolled, and a halo's rows make no output
_SHARES = (2, 4, 8)  # every device with clusters allows these
_LEAST_SHARE = 8  # units of depth


@dataclass(frozen=True)
class ProductMethod:
    matrix: Matrix
    tiling: Tiling

    @property
    def name(self) -> str:
        matrix = self.matrix
        return f"{self.tiling!r} run={matrix.run} shares={matrix.shares} lanes={matrix.lane_run}"

    def kernel(self, setting: Setting, node: Node, conv: Filter) -> Kernel:
        k, matrix = setting.builder(), self.matrix
        finish = Finish(k, setting, node)
        finish.is_rough |= matrix.for_tensor_cores and finish.output.memory.dtype in HALVES
        product(matrix, self.tiling, conv, Tensor(k, setting, node.inputs[0]), finish)
        phases = matrix.columns // matrix.channels
        over, where = f" over {phases} phases" * (phases > 1), " on tensor cores" * matrix.for_tensor_cores
        shares = f", sums split by {matrix.shares}" * (matrix.shares > 1)
        return k.finish(f"matrix product{over}{where}, {self.tiling}{shares}")


def propose_products(problem: Problem) -> list[ProductMethod]:
    """The most promising first."""
    dtype = _product_dtype(problem)
    floats = problem.floats if problem.dtype == "float32" else "whole"
    matrix_for = cache(
        lambda columns, run, *rest: Matrix(problem.op, dtype, floats, columns, run, problem.planar, *rest)
    )
    methods: list[ProductMethod] = []
    for (part, rows, columns, warpgroups, turned), run in itertools.product(
        _shapes(problem, matrix_for(8, 1)), _runs(problem)
    ):
        whole = matrix_for(columns, run)
        if 4 * whole.halo >= rows or (columns >= 2 * whole.columns + 8 and columns > 8):
            continue
        if methods and 16 * columns <= min(whole.columns, 128):
            continue
        matrices = [whole, *(matrix_for(columns, run, n) for n in _shares(problem, whole, rows))]
        if not turned and (lane_run := _lane_run(whole, part[1])):
            matrices.append(matrix_for(columns, run, 1, lane_run))
        for matrix in matrices:
            tilings = (
                Tiling(rows, columns, part, *each, warpgroups, turned=turned)
                for each in _pipelines(problem, matrix)
            )
            methods += [ProductMethod(matrix, tiling) for tiling in tilings if _fits(problem, matrix, tiling)]
    return sorted(methods, key=lambda method: cycles(problem, method.matrix, method.tiling))


def _product_dtype(problem: Problem) -> str:
    op = problem.op
    narrow = problem.target.dialect.has_tensor_cores and problem.dtype != "float32"
    if narrow and (op.integer or problem.floats != "whole" or (op.finite and op.narrow)):
        return problem.dtype
    return op.sum_dtype


def _shapes(problem: Problem, matrix: Matrix) -> Iterator[tuple[tuple[int, int], int, int, bool, bool]]:
    """A part, the rows and columns, and whether they are for warp groups."""
    target = problem.target
    roomy = target.many_registers and target.most_threads >= _THREADS_FOR_MANY_REGISTERS
    tables = [_FOR_WARPS if matrix.for_tensor_cores else _FOR_MANY_REGISTERS if roomy else _FOR_FEW_REGISTERS]
    if (
        target.dialect.warpgroup_product
        and matrix.for_tensor_cores
        and not (matrix.split or matrix.op.integer)
    ):
        # Warps are then only worth their while for narrow tiles, or for sums in pieces.
        if not matrix.sums_in_pieces:
            tables = [{part: sizes for part, sizes in _FOR_WARPS.items() if part[1] <= _NARROW_PART}]
        tables += [_FOR_WARPGROUPS, _TURNED]
    for table in tables:
        yield from (
            (part, *size, table in (_FOR_WARPGROUPS, _TURNED), table is _TURNED)
            for part, sizes in table.items()
            for size in sizes
        )


def _shares(problem: Problem, matrix: Matrix, rows: int) -> list[int]:
    """Sums are split only to give idle compute units work."""
    if not (problem.target.dialect.has_clusters and matrix.for_tensor_cores):
        return []
    tiles = ceil_div(problem.pixels, prod(matrix.strides) * rows) * len(matrix.blocks) * matrix.op.groups
    return [
        n
        for n in _SHARES
        if tiles * n <= 2 * problem.target.compute_units and matrix.most_units >= n * _LEAST_SHARE
    ]


def _lane_run(matrix: Matrix, columns: int) -> int:
    """For parts of so many columns, or 0 if their sums cannot be stored from the registers."""
    if not matrix.for_tensor_cores or matrix.planar or (matrix.op.integer and matrix.has_factors):
        return 0
    run = gcd(matrix.store_lanes, columns // QUAD)
    return run if run > 1 else 0


def _runs(problem: Problem) -> Iterator[int]:
    """A run must divide the taps, so that an ordinary convolution has none of zero."""
    yield 1
    op, taps = problem.op, max(problem.op.phases[2], key=lambda taps: taps.count)
    # With many channels, loading the inputs costs less than the halo.
    if taps.in_step == 1 and (
        op.out_channels // op.groups < _FEW_CHANNELS or problem.target.dialect.warpgroup_product
    ):
        longest = min(taps.count, _LONGEST_RUN, _LONGEST_HALO // taps.gap + 1)
        yield from (run for run in range(2, longest + 1) if taps.count % run == 0)


def _pipelines(problem: Problem, matrix: Matrix) -> list[tuple[int, int]]:
    """Units in a step, and stages."""
    if not problem.target.dialect.has_tensor_cores:
        return [(1, 2), (2, 2), (4, 2)]
    # No stage stays empty, no step is mostly padding, and a long sum takes long steps.
    return [
        (units, stages)
        for units, stages in itertools.product((2, 4, 8), (2, 3, 4, 6))
        if (stages - 2) * units < max(matrix.most_units, 1)
        and (units == 2 or units < 2 * matrix.most_units)
        and units * matrix.run * 16 >= min(matrix.most_units, 64)
    ]


def _fits(problem: Problem, matrix: Matrix, tiling: Tiling) -> bool:
    target = problem.target
    if matrix.split and (
        prod(tiling.part) > _MOST_SPLIT_PART or tiling.rows * tiling.columns > _MOST_SPLIT_TILE
    ):
        return False
    if matrix.lane_run and tiling.sums(matrix) * problem.epilogue > _MOST_UNROLLED:
        return False
    return (
        tiling.columns <= tiling.threads(matrix) <= target.most_threads
        and local_bytes(matrix, tiling, problem.wide) <= target.local_bytes
        and tiling.staged(matrix) <= _MOST_STAGED
        and not (tiling.warpgroups and matrix.sums_in_pieces)
    )
