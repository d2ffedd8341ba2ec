"""Converters for the operators that sum up or rank along axes."""

from typing import Any

from upfold.frontends.axes import positive_axes, positive_axis
from upfold.frontends.torch.arguments import Ints, Promoted
from upfold.ir.builder import Builder
from upfold.ir.composites import ranking, shaping, statistics
from upfold.ir.dims import Dims, Size, product
from upfold.ir.expr import functions
from upfold.ir.expr.core import Expr
from upfold.ir.ops.reduce import Statistic
from upfold.ir.ops.scan import Scan
from upfold.ir.values import Value, constant
from upfold.support.errors import Unsupported
from upfold.support.types import DType

# The shape of the result in the trace says what `keepdim` does, and its type what `dtype` does.


def reduce(
    statistic: Statistic,
    b: Builder,
    input: Value,
    dim: Ints | None = None,
    keepdim: Any = False,
    *,
    dtype: Any = None,
    result: Dims,
    result_type: DType,
) -> Value:
    return b.reshape(
        statistics.reduce(b, statistic, b.cast(input, result_type), reduced_axes(input, dim)), result
    )


def any_or_all(
    statistic: Statistic,
    b: Builder,
    input: Value,
    dim: Ints | None = None,
    keepdim: Any = False,
    *,
    result: Dims,
    result_type: DType,
) -> Value:
    if dim is not None and not dim:
        raise Unsupported("an empty list of axes")
    return b.cast(reduce(statistic, b, input, dim, result=result, result_type="bool"), result_type)


def extreme(
    statistic: Statistic,
    b: Builder,
    input: Value,
    dim: int | None = None,
    keepdim: Any = False,
    *,
    result: Dims,
) -> Value | list[Value]:
    """With an axis, also the positions."""
    values = reduce(
        statistic, b, input, None if dim is None else [dim], result=result, result_type=input.dtype
    )
    return values if dim is None else [values, arg_extreme(statistic == "max", b, input, dim, result=result)]


def arg_extreme(
    largest: bool, b: Builder, input: Value, dim: int | None = None, keepdim: Any = False, *, result: Dims
) -> Value:
    x, axis = (shaping.flatten(b, input, 0), 1) if dim is None else (input, positive_axis(dim, input.rank))
    return b.reshape(ranking.arg_extreme(b, x, axis, largest), result)


def top_k(
    b: Builder, input: Value, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Value | None]:
    """Without the positions, which for equal values come in an order of PyTorch's own."""
    if not sorted:
        raise Unsupported("sorted=False")
    return [ranking.top_k(b, input, positive_axis(dim, input.rank), k, largest)[0], None]


def sort(
    b: Builder, input: Value, dim: int = -1, descending: bool = False, *, stable: bool | None = False
) -> list[Value | None]:
    axis = positive_axis(dim, input.rank)
    values, positions = ranking.top_k(b, input, axis, input.shape[axis], descending)
    return [values, positions if stable else None]


def variance(
    takes_root: bool,
    b: Builder,
    input: Value,
    dim: Ints | None = None,
    *,
    correction: float | None = None,
    keepdim: Any = False,
    result: Dims,
) -> Value:
    def corrected(mean_square: Expr, count: Expr) -> Expr:
        if correction != 0:
            mean_square *= count / functions.relu(count - (1 if correction is None else correction))
        return functions.sqrt(mean_square) if takes_root else mean_square

    axes = reduced_axes(input, dim)
    count = b.cast(constant(product(input.shape[axis] for axis in axes)), "float32")
    return b.reshape(b.map(corrected, statistics.variance(b, input, axes), count), result)


def vector_norm(
    b: Builder,
    input: Value,
    ord: float = 2,
    dim: Ints | None = None,
    keepdim: Any = False,
    *,
    dtype: Any = None,
    result: Dims,
) -> Value:
    if not ord > 0:
        raise Unsupported("an order that is not positive")
    return b.reshape(statistics.vector_norm(b, input, reduced_axes(input, dim), ord), result)


def log_sum_exp(b: Builder, input: Promoted, dim: Ints, keepdim: Any = False, *, result: Dims) -> Value:
    return b.reshape(statistics.log_sum_exp(b, input, reduced_axes(input, dim)), result)


def scan(function: Any, b: Builder, input: Promoted, dim: int, *, dtype: Any = None) -> Value:
    return b.add(Scan(positive_axis(dim, input.rank), function), input)


def reduced_axes(x: Value, dim: Ints | None) -> list[int]:
    """An empty list stands for all."""
    return positive_axes([*dim], x.rank) if dim else list(range(x.rank))
