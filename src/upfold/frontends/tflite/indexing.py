"""Converters for operators that find or follow positions."""

from math import prod

import numpy as np

from upfold.frontends.axes import positive_axes
from upfold.support.errors import Unsupported
from upfold.frontends.tflite import schema
from upfold.frontends.tflite.builder import LARGEST_FOLDED, Builder
from upfold.frontends.tflite.file import SourceOperator
from upfold.frontends.tflite.movement import equal_parts, without_axes
from upfold.frontends.tflite.value import Value, graph_axis
from upfold.ir.expr.core import Expr
from upfold.ir.expr.functions import clamp
from upfold.ir.ops.indexing import ArgMax, Take
from upfold.support.errors import Error
from upfold.support.types import Shape

_MOST_POSITIONS = 2**24  # they are worked out in float32


def arg_max(builder: Builder, operator: SourceOperator) -> Value:
    x, like = builder.input(operator, 0), _positions(builder.output_type(operator))
    [axis] = positive_axes(builder.input(operator, 1).integers("an axis", 1), x.rank)
    _check_count(x.shape[axis])
    _check_type_option(operator, like)
    y = builder.emit(ArgMax(graph_axis(axis, x.rank)), [x], like)
    return builder.reshape(y, without_axes(x.shape, [axis]))


def gather(builder: Builder, operator: SourceOperator) -> Value:
    if operator.options.integer(1):
        raise Unsupported("batch_dims")
    x, indices = builder.input(operator, 0), _positions(builder.input(operator, 1))
    [axis] = positive_axes([operator.options.integer(0)], x.rank)
    return _take(builder, x, axis, [indices], indices.shape)


def gather_nd(builder: Builder, operator: SourceOperator) -> Value:
    x, indices = builder.input(operator, 0), _positions(builder.input(operator, 1))
    if not indices.rank or not 0 < indices.shape[-1] <= x.rank:
        raise Error(f"indices of shape {indices.shape} do not suit a tensor of shape {x.shape}")
    columns = equal_parts(builder, indices, indices.rank - 1, indices.shape[-1])
    return _take(builder, x, 0, columns, indices.shape[:-1])


def _take(builder: Builder, x: Value, first: int, indices: list[Value], shape: Shape) -> Value:
    """`indices` run along the axes from `first` on. In the result, `shape` takes those axes' place."""
    _check_count(prod(x.shape))
    ahead, behind = x.shape[:first], x.shape[first + len(indices) :]
    rows = prod(ahead) * prod(behind)
    builder.gather_positions.add(max(rows, min(rows * prod(shape), LARGEST_FOLDED)))
    starts = np.arange(prod(ahead), dtype=np.int32) * prod(x.shape[first:])
    at_index_zero = Value.constant(starts[:, None, None] + np.arange(prod(behind), dtype=np.int32))

    def position(total: Expr, *along_axes: Expr) -> Expr:
        for axis, index in enumerate(along_axes, first):
            total += clamp(index, 0, x.shape[axis] - 1) * prod(x.shape[axis + 1 :])
        return total

    columns = [builder.reshape(index, (1, prod(shape), 1)) for index in indices]
    positions = builder.apply(position, [at_index_zero, *columns], at_index_zero)
    y = builder.emit(Take(), [positions, builder.reshape(x, (prod(x.shape),))], x)
    return builder.reshape(y, (*ahead, *shape, *behind))


def _positions(x: Value) -> Value:
    if x.dtype not in (np.int32, np.int64):
        raise Error(f"positions must be int32 or int64, got {x.dtype}")
    return x


def _check_count(positions: int) -> None:
    if not 0 < positions <= _MOST_POSITIONS:
        raise Unsupported(f"{positions} positions (at most {_MOST_POSITIONS})")


def _check_type_option(operator: SourceOperator, like: Value) -> None:
    """The first option repeats the output's type."""
    if (code := operator.options.integer(0, "b")) not in schema.TYPES or schema.TYPES[code] != like.dtype:
        raise Error(f"its options ask for {schema.type_name(code)}, but its output is {like.dtype}")
