"""Converters for operators that find or follow positions."""

from math import prod

import numpy as np

from upfold.frontends.axes import positive_axes
from upfold.frontends.tflite import schema
from upfold.frontends.tflite.movement import equal_parts
from upfold.frontends.tflite.operation import Operation, sizes
from upfold.frontends.tflite.tensor import Tensor
from upfold.ir.builder import Builder
from upfold.ir.composites import statistics
from upfold.ir.expr.core import Expr
from upfold.ir.expr.functions import clamp
from upfold.ir.ops.gather import Gather
from upfold.ir.values import Value, constant
from upfold.runtime.signature import EXACT_INTEGERS
from upfold.support.errors import Error, Unsupported
from upfold.support.types import Shape


def arg_max(b: Builder, op: Operation) -> Value:
    x, dtype = op.data(0), op.output.dtype
    axes = positive_axes(op.integers(1, "an axis", 1), x.rank)
    _check_positions(op.output, sizes(x)[axes[0]])
    if schema.TYPES.get(code := op.options.integer(0, "b")) != dtype:
        raise Error(f"its options ask for {schema.type_name(code)}, but its output is {dtype}")
    return statistics.reduce(b, "argmax", x, axes, keep_axes=False, dtype=dtype)


def gather(b: Builder, op: Operation) -> Value:
    if op.options.integer(1):
        raise Unsupported("batch_dims")
    x, indices = op.operand(0), op.value(1)
    _check_positions(op.tensor(1), prod(sizes(x)))
    [axis] = positive_axes([op.options.integer(0)], x.rank)
    return _take(b, x, axis, [indices], sizes(indices))


def gather_nd(b: Builder, op: Operation) -> Value:
    x, indices = op.operand(0), op.value(1)
    _check_positions(op.tensor(1), prod(sizes(x)))
    if not indices.rank or not 0 < (depth := sizes(indices)[-1]) <= x.rank:
        raise Error(f"indices of shape {indices.shape} do not suit a tensor of shape {x.shape}")
    return _take(b, x, 0, equal_parts(b, indices, indices.rank - 1, depth), sizes(indices)[:-1])


def _take(b: Builder, x: Value, first: int, indices: list[Value], shape: Shape) -> Value:
    """`indices` run along the axes from `first` on. In the result, `shape` takes those axes' place."""
    whole = sizes(x)
    ahead, behind = whole[:first], whole[first + len(indices) :]
    b.budget.compute(4 * (prod(ahead) + prod(behind)))
    starts = np.arange(0, prod(whole), prod(whole[first:]), dtype=np.int32)[:, None, None]

    def position(start: Expr, offset: Expr, *along_axes: Expr) -> Expr:
        for axis, index in enumerate(along_axes, first):
            start += clamp(index, 0, whole[axis] - 1) * prod(whole[axis + 1 :])
        return start + offset

    columns = [b.reshape(index, (1, prod(shape), 1)) for index in indices]
    positions = b.map(position, constant(starts), constant(np.arange(prod(behind), dtype=np.int32)), *columns)
    return b.reshape(b.add(Gather(), positions, b.reshape(x, (prod(whole),))), (*ahead, *shape, *behind))


def _check_positions(positions: Tensor, count: int) -> None:
    if not positions.wide_integer:
        raise Error(f"positions must be int32 or int64, got {positions.dtype}")
    if count > EXACT_INTEGERS:  # they are worked out in float32
        raise Unsupported(f"{count} positions (at most {EXACT_INTEGERS})")
