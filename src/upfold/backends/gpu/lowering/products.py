"""Tilings for convolutions as matrix products."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import gcd, prod

from upfold.backends.gpu.executable import Kernel
from upfold.backends.gpu.kernels.matrix import Matrix
from upfold.backends.gpu.kernels.microkernels import WARP, Tiling
from upfold.backends.gpu.kernels.product import local_bytes, product
from upfold.backends.gpu.kernels.tensors import Finish, Setting, Tensor
from upfold.backends.gpu.lowering.problem import Problem
from upfold.ir.graph import Node
from upfold.ir.ops.conv import Filter
from upfold.support.integers import ceil_div

# For each size of a part, the rows and columns of work-groups that are made of it.
_Shapes = dict[tuple[int, int], list[tuple[int, int]]]

_FOR_TENSOR_CORES: _Shapes = {
    (64, 64): [(128, 128), (256, 64)],
    (64, 48): [(128, 96), (256, 48)],
    (64, 32): [(128, 128), (128, 64), (256, 64), (256, 32)],
    (32, 64): [(128, 64), (128, 128)],
    (32, 48): [(128, 48), (128, 96)],
    (32, 40): [(128, 80), (128, 40)],
    (32, 32): [(128, 64), (64, 64), (128, 32), (256, 32)],
    (32, 24): [(128, 24)],
    (64, 16): [(256, 16)],
    (32, 16): [(128, 16), (256, 16)],
    (64, 8): [(256, 8)],
    (32, 8): [(128, 8)],
}
_FOR_MANY_REGISTERS: _Shapes = {
    (8, 12): [(128, 96), (256, 48)],
    (8, 8): [(128, 128), (128, 64), (256, 32)],
    (4, 12): [(256, 24), (256, 12)],
    (4, 8): [(128, 32), (256, 16), (256, 8)],
    (2, 12): [(256, 12)],
    (2, 4): [(256, 4)],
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
_FEW_CHANNELS = 128  # the widest tile
# Of a compute unit.
_REGISTERS, _LOCAL_BYTES = 1 << 16, 220_000
_LONGEST_RUN, _LONGEST_HALO = 7, 12  # a run is unrolled, and a halo's rows make no output
# With fewer compute units, even a small input has enough large tiles for all.
_MANY_UNITS = 16


@dataclass(frozen=True)
class ProductMethod:
    matrix: Matrix
    tiling: Tiling
    small: Tiling | None

    @property
    def name(self) -> str:
        return f"{self.tiling!r} run={self.matrix.run}"

    def kernels(self, setting: Setting, node: Node, conv: Filter) -> list[Kernel]:
        kernels, matrix = [], self.matrix
        phases = matrix.columns // matrix.channels
        where = " on tensor cores" if matrix.for_tensor_cores else ""
        for tiling in filter(None, (self.tiling, self.small)):
            k = setting.builder()
            product(matrix, tiling, conv, Tensor(k, setting, node.inputs[0]), Finish(k, setting, node))
            kernels.append(
                k.finish(f"matrix product{f' over {phases} phases' * (phases > 1)}{where}, {tiling}")
            )
        return kernels


def propose_products(problem: Problem) -> list[ProductMethod]:
    """The most promising first."""
    op, target, dtype = problem.op, problem.target, _product_dtype(problem)
    split = target.dialect.has_tensor_cores and problem.dtype == "float32" and problem.may_round
    matrices: dict[tuple[int, int], Matrix] = {}
    options: list[tuple[float, int, ProductMethod]] = []
    shapes = _shapes(problem, split or dtype not in ("float32", "int32"))
    for part, (rows, columns) in ((part, size) for part, sizes in shapes.items() for size in sizes):
        for run in _runs(problem):
            matrix = matrices.setdefault(
                (columns, run), Matrix(op, dtype, split, columns, run, problem.planar)
            )
            if options and 8 * columns <= min(matrix.columns, 128):
                continue
            if 4 * matrix.halo >= rows or (columns >= 2 * matrix.columns + 8 and columns > 8):
                continue
            for units, stages in _pipelines(problem):
                tiling = Tiling(rows, columns, part, units, stages)
                if _fits(problem, matrix, tiling):
                    small = _small(problem, matrix) if target.compute_units >= _MANY_UNITS else None
                    options.append(
                        (_cost(matrix, tiling), len(options), ProductMethod(matrix, tiling, small))
                    )
    return [method for *_, method in sorted(options)]


def _product_dtype(problem: Problem) -> str:
    op = problem.op
    narrow = problem.target.dialect.has_tensor_cores and problem.dtype != "float32"
    if narrow and (op.integer or problem.may_round or (op.finite and op.narrow)):
        return problem.dtype
    return op.sum_dtype


def _shapes(problem: Problem, tensor_cores: bool) -> _Shapes:
    if tensor_cores:
        return _FOR_TENSOR_CORES
    roomy = problem.target.many_registers and problem.target.most_threads >= _THREADS_FOR_MANY_REGISTERS
    return _FOR_MANY_REGISTERS if roomy else _FOR_FEW_REGISTERS


def _runs(problem: Problem) -> Iterator[int]:
    """A run must divide the taps, so that an ordinary convolution has none of zero."""
    yield 1
    op, taps = problem.op, max(problem.op.phases[2], key=lambda taps: taps.count)
    # With many channels, loading the inputs costs less than the halo.
    if taps.in_step == 1 and op.out_channels // op.groups < _FEW_CHANNELS:
        longest = min(taps.count, _LONGEST_RUN, _LONGEST_HALO // taps.gap + 1)
        yield from (run for run in range(2, longest + 1) if taps.count % run == 0)


def _pipelines(problem: Problem) -> list[tuple[int, int]]:
    """Units in a step, and stages."""
    if problem.target.dialect.has_tensor_cores:
        return [(units, stages) for units in (2, 4, 8) for stages in (2, 3)]
    return [(1, 2), (2, 2), (4, 2)]


def _fits(problem: Problem, matrix: Matrix, tiling: Tiling) -> bool:
    target = problem.target
    if matrix.split and (
        prod(tiling.part) > _MOST_SPLIT_PART or tiling.rows * tiling.columns > _MOST_SPLIT_TILE
    ):
        return False
    return (
        tiling.columns <= tiling.threads(matrix) <= target.most_threads
        and local_bytes(matrix, tiling, problem.wide) <= target.local_bytes
        and _staged(matrix, tiling) <= _MOST_STAGED
    )


def _small(problem: Problem, matrix: Matrix) -> Tiling | None:
    """A tiling that keeps many compute units busy on a small input, with the same packed weights."""
    widths = (16, 24, 8) if matrix.split else (32, 24, 16, 8, 12, 4)
    columns = next(n for n in widths if matrix.block_columns % n == 0)
    part = (16, columns) if matrix.for_tensor_cores else (2 if columns > 12 else 1, 4)
    options = (Tiling(64, columns, part, *pipeline) for pipeline in reversed(_pipelines(problem)))
    return next((tiling for tiling in options if _fits(problem, matrix, tiling)), None)


def _loads(matrix: Matrix) -> int:
    """For a unit of inputs, unless one copy takes it whole."""
    piece = 1 if matrix.planar else gcd(matrix.depth, matrix.unit)
    return 0 if piece == matrix.unit else matrix.unit // piece


def _staged(matrix: Matrix, tiling: Tiling) -> float:
    """The registers in which a work-item holds the next step's inputs."""
    return _loads(matrix) and max(_loads(matrix), 4) * tiling.rows * tiling.units / tiling.threads(matrix)


def _cost(matrix: Matrix, tiling: Tiling) -> float:
    """About the cycles of one compute unit for each position.

    The factors were fitted on one H100. Its choice there takes a tenth longer than the best, on average.
    """
    rows, columns, (down, across), area = (
        tiling.rows,
        tiling.columns,
        tiling.part,
        tiling.rows * tiling.columns,
    )
    threads, operands = tiling.threads(matrix), 1 + matrix.split
    if matrix.for_tensor_cores:
        registers = (down * across / WARP + across / 2) * operands + down / 2
        products = area * (matrix.lines * (0.0049 + 0.048 / down) + 0.048 * matrix.run / across)
    else:
        registers = down * across * (1 + matrix.sums_in_pieces) + 4 * down + across
        products = rows * min(columns, matrix.columns) * matrix.run * (0.04 + 0.048 * (1 / down + 1 / across))
    registers += 0.8 * _staged(matrix, tiling) + 24
    # Work-groups that share a compute unit fill each other's waits.
    groups = max(
        min(_REGISTERS / min(registers, 255) / threads, _LOCAL_BYTES / local_bytes(matrix, tiling, False))
        // 1,
        1,
    )
    loading = rows * (0.18 + 0.46 / tiling.units + 0.046 * _loads(matrix)) + 0.155 * columns * matrix.lines
    steps = sum(ceil_div(matrix.unit_count(block), tiling.units) for block in matrix.blocks)
    ends = len(matrix.blocks) * (rows * (0.35 * min(columns, matrix.columns) + 3.2) + 300 / groups)
    cycles = steps * (tiling.units * (products + loading) + 42 / groups) + ends
    # Halos waste more on short rows, and large tiles more at the end of a launch.
    return float(cycles / (rows - matrix.halo) * (1 + matrix.halo / 25) * (1 + area * operands / 150_000))
