"""Tilings for convolutions as matrix products."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

from upfold.backends.opencl.codegen.builder import Kernel
from upfold.backends.opencl.kernels.engines import Tiling
from upfold.backends.opencl.kernels.matrix import Matrix, fits_float16
from upfold.backends.opencl.kernels.product import local_bytes, product
from upfold.backends.opencl.kernels.tensors import Finish, Setting, Tensor
from upfold.backends.opencl.kernels.windows import unpadded_phases
from upfold.backends.opencl.lowering.problem import Problem
from upfold.graph.graph import Node

# For each size of a part, the rows and columns of work-groups that are made of it.
_Shapes = dict[tuple[int, int], list[tuple[int, int]]]

_FOR_TENSOR_CORES: _Shapes = {
    (64, 64): [(128, 128), (256, 64), (256, 128)],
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
_FOR_FEW_REGISTERS: _Shapes = {
    (4, 8): [(64, 64), (64, 32)],
    (4, 4): [(64, 32), (128, 16), (16, 16), (16, 4)],
    (2, 12): [(128, 12)],
    (2, 8): [(128, 8)],
    (2, 4): [(128, 4)],
}
# In a warp. Each takes two registers.
_MOST_SPLIT_SUMS = 64 * 32
_LONGEST_RUN, _LONGEST_HALO = 7, 12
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

    def kernels(self, setting: Setting, node: Node) -> list[Kernel]:
        kernels, matrix = [], self.matrix
        phases = matrix.columns // matrix.channels
        where = " on tensor cores" if matrix.for_tensor_cores else ""
        for tiling in filter(None, (self.tiling, self.small)):
            k = setting.builder()
            product(matrix, tiling, Tensor(k, setting, node.inputs[0]), Finish(k, setting, node))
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
    if narrow and (op.integer or problem.may_round or (op.finite and fits_float16(op.weight))):
        return problem.dtype
    return "int32" if op.integer else "float32"


def _shapes(problem: Problem, tensor_cores: bool) -> _Shapes:
    if tensor_cores:
        return _FOR_TENSOR_CORES
    return _FOR_MANY_REGISTERS if problem.target.many_registers else _FOR_FEW_REGISTERS


def _runs(problem: Problem) -> Iterator[int]:
    """Only a transposed convolution can mend what false taps do, so another's runs must fit its taps."""
    yield 1
    taps = max(unpadded_phases(problem.op)[2], key=lambda taps: taps.count)
    for run in range(2, min(taps.count, _LONGEST_RUN) + 1) if taps.in_step == 1 else ():
        if taps.count % run == 0 and (run - 1) * taps.gap <= _LONGEST_HALO:
            yield run


def _pipelines(problem: Problem) -> list[tuple[int, int]]:
    """Units in a step, and stages."""
    if problem.target.dialect.has_tensor_cores:
        return [(units, stages) for units in (2, 4, 8) for stages in (2, 3, 4)]
    return [(1, 2), (2, 2), (4, 2)]


def _fits(problem: Problem, matrix: Matrix, tiling: Tiling) -> bool:
    target = problem.target
    if matrix.split and prod(tiling.part) > _MOST_SPLIT_SUMS:
        return False
    return tiling.columns <= tiling.threads(matrix) <= target.most_threads and (
        local_bytes(matrix, tiling, problem.wide) <= target.local_bytes
    )


def _small(problem: Problem, matrix: Matrix) -> Tiling | None:
    """A tiling that keeps many compute units busy on a small input, with the same packed weights."""
    if matrix.for_tensor_cores:
        columns = next(n for n in (32, 24, 16, 8) if matrix.block_columns % n == 0)
        tiling = Tiling(64, columns, (16, columns), 8)
    else:
        columns = next(n for n in (32, 24, 16, 12, 8, 4) if matrix.block_columns % n == 0)
        tiling = Tiling(64 if matrix.halo else 32, columns, (2 if columns > 12 else 1, 4), 8)
    options = (replace(tiling, units=units, stages=stages) for units, stages in _pipelines(problem)[::-1])
    return next((t for t in options if t.stages <= 3 and _fits(problem, matrix, t)), None)


def _cost(matrix: Matrix, tiling: Tiling) -> float:
    """Cycles of one compute unit for each position."""
    rows, columns, (down, across), run = tiling.rows, tiling.columns, tiling.part, matrix.run
    if matrix.for_tensor_cores:
        products = rows * columns * matrix.lines / 150
        local = rows * columns * (matrix.lines / down + run / across) / 8
    else:
        products = rows * min(columns, matrix.columns) * run / 32
        local = rows * columns * run * (1 / down + 1 / across) / 14
    fetching = (rows * (1.5 if tiling.units == 2 else 1) + columns * matrix.lines) / 2.5
    local += (rows + columns * run) / 8
    unit = (products**3 + local**3 + fetching**3) ** (1 / 3)
    step = tiling.units * unit + 40 * (1.5 if tiling.stages == 2 else 1)
    steps = sum(-(-matrix.unit_count(block) // tiling.units) for block in matrix.blocks)
    ends = len(matrix.blocks) * (rows * min(columns, matrix.columns) / 8 + 2 * rows + 200)
    return float((steps * step + ends) / (rows - matrix.halo) * (1 + matrix.halo / 64))
