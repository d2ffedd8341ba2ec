"""Reductions. On booleans, "max" is any and "min" is all."""

from collections.abc import Callable, Sequence

import numpy as np

from upfold.ir.builder import Builder
from upfold.ir.composites.shaping import squeeze
from upfold.ir.expr import functions
from upfold.ir.expr.core import Expr
from upfold.ir.ops.reduce import Reduce, Statistic
from upfold.ir.values import Value
from upfold.support.types import DType

LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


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


def sum_of(b: Builder, function: Callable[[Expr], Expr], x: Value, axes: Sequence[int]) -> Value:
    """Of `function` of each element. Like all that follow, it keeps the axes."""
    return reduce(b, "sum", b.map(function, x, dtype=statistics_type(x)), axes)


def variance(b: Builder, x: Value, axes: Sequence[int], mean: Value | None = None) -> Value:
    """The mean of the squared distances from the `mean`, which is by default that over the same axes."""
    mean = mean or reduce(b, "mean", x, axes, dtype=statistics_type(x))
    squares = b.map(lambda x, m: (distance := x - m) * distance, x, mean, dtype=statistics_type(x))
    return reduce(b, "mean", squares, axes)


def vector_norm(b: Builder, x: Value, axes: Sequence[int], p: float) -> Value:
    """For a positive `p`, which may be infinite."""
    if p == np.inf:
        return reduce(b, "max", b.map(functions.absolute, x), axes)
    total = sum_of(b, lambda x: absolute_power(x, p), x, axes)
    return total if p == 1 else b.map(lambda total: absolute_power(total, 1 / p), total)


def log_sum_exp(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    top = reduce(b, "max", x, axes)
    finite = b.map(
        lambda t: functions.clamp(t, -LARGEST_FLOAT32, LARGEST_FLOAT32), top, dtype=statistics_type(x)
    )
    powers = b.map(lambda x, top: functions.exp(x - top), x, finite, dtype=statistics_type(x))
    return b.map(lambda total, top: functions.log(total) + top, reduce(b, "sum", powers, axes), finite)


def absolute_power(x: Expr, p: float) -> Expr:
    size = x if p in (2, 4) else functions.absolute(x)
    return functions.POWERS[p](size) if p in functions.POWERS else functions.exp(functions.log(size) * p)


def statistics_type(x: Value) -> DType:
    """That of the terms and totals on the way to a result, and of what the functions above return."""
    return "float32" if "float16" in x.dtype else x.dtype
