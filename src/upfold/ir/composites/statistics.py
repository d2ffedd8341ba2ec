"""Reductions."""

from collections.abc import Sequence

from upfold.ir.builder import Builder
from upfold.ir.composites.shaping import squeeze
from upfold.ir.ops.reduce import Reduce, Statistic
from upfold.ir.values import Value
from upfold.support.types import DType


def reduce(
    b: Builder,
    statistic: Statistic,
    x: Value,
    axes: Sequence[int],
    keep_axes: bool = True,
    dtype: DType | None = None,
) -> Value:
    y = b.add(Reduce(statistic, tuple(sorted(axes))), x, dtype=dtype) if axes else x
    return y if keep_axes else squeeze(b, y, axes)
