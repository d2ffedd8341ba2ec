"""Converters for operators that make, find or follow positions. A negative index is out of range."""

import math
from typing import Any

import numpy as np

from upfold.frontends.axes import positive_axis
from upfold.frontends.tflite import schema
from upfold.frontends.tflite.elementwise import check_same_scale
from upfold.frontends.tflite.operation import Operation
from upfold.ir.builder import Builder
from upfold.ir.composites import indexing, positions, ranking
from upfold.ir.dims import size_formula
from upfold.ir.expr.core import at_least
from upfold.ir.ops.indexing import Reduction
from upfold.ir.ops.scan import Scan
from upfold.ir.values import Value, constant
from upfold.support.errors import Error, Unsupported
from upfold.support.integers import ceil_div


def arg_extreme(largest: bool, b: Builder, op: Operation) -> Value:
    x, dtype = op.value(0), op.output.position_type
    if schema.TYPES.get(code := op.options.integer(0, "b")) != dtype:
        raise Error(f"its options ask for {schema.type_name(code)}, but its output is {dtype}")
    return b.cast(ranking.arg_extreme(b, x, op.axis(1, x.rank), largest, keep_axis=False), dtype)


def top_k(b: Builder, op: Operation) -> list[Value]:
    x, [count] = op.operand(0), op.sizes(1, "a count", 1)
    values, places = ranking.top_k(b, x, positive_axis(-1, x.rank), count, largest=True)
    return [values, b.cast(places, op.outputs[-1].position_type)]


def gather(b: Builder, op: Operation) -> Value:
    x, indices = op.operand(0), op.positions(1)
    axis, batch_dims = positive_axis(op.options.integer(0), x.rank), op.options.integer(1)
    batch_dims += indices.rank * (batch_dims < 0)
    if not 0 <= batch_dims <= min(axis, indices.rank):
        raise Error(f"its batch_dims must lie in [0, {min(axis, indices.rank)}], got {batch_dims}")
    return indexing.take(b, x, indices, axis, from_end=False, batch_dims=batch_dims)


def gather_nd(b: Builder, op: Operation) -> Value:
    return indexing.take_nd(b, op.operand(0), op.positions(1), from_end=False)


def embedding_lookup(b: Builder, op: Operation) -> Value:
    """A quantized table may give floats."""
    if op.output.dtype != "float32":
        table = op.operand(1)
    else:
        table = constant(op.weights(1)) if op.tensor(1).dtype == "uint8" else op.number(1)
    return indexing.take(b, table, op.positions(0), positive_axis(0, table.rank), from_end=False)


def scatter_nd(b: Builder, op: Operation) -> Value:
    """It adds the updates to zeros."""
    updates = op.term(1)
    check_same_scale(op, 1)
    zeros = b.broadcast(constant(0, updates.dtype), op.sizes(2, "a shape"))
    reduction: Reduction = "maximum" if updates.dtype == "bool" else "add"
    return indexing.put_nd(b, zeros, op.positions(0), updates, reduction, from_end=False)


def unsorted_segments(reduction: Reduction, b: Builder, op: Operation) -> Value:
    """A segment's number may be negative, which leaves its data out."""
    x, segments, [count] = op.term(0), op.positions(1), op.sizes(2, "a count", 1)
    if x.dtype not in ("float32", "int32") or op.output.quantization:
        raise Unsupported(f"type {op.output.dtype}")
    b.require.same_shape(x.shape[: segments.rank], segments.shape, "its segments do not suit {}", x.shape)
    limits: Any = np.iinfo(x.dtype) if x.is_integer else np.finfo(x.dtype)
    empty = {"add": 0, "multiply": 1, "maximum": limits.min, "minimum": limits.max}[reduction]
    # What is left out goes to one more segment, ahead of the others.
    totals = b.broadcast(constant(empty, x.dtype), (count + 1, *x.shape[segments.rank :]))
    places = b.map(lambda segment: at_least(segment + 1, 0), segments)
    return b.slice(indexing.put_at(b, totals, [places], x, 0, reduction, from_end=False), 0, 1, count)


def cumulative_sum(b: Builder, op: Operation) -> Value:
    x, (exclusive, reverse) = op.term(0), (bool(op.options.integer(field, "B")) for field in (0, 1))
    if x.dtype == "bool":
        raise Unsupported("type bool")
    return b.add(Scan(op.axis(1, x.rank), "add", exclusive, reverse), x)


def one_hot(b: Builder, op: Operation) -> Value:
    indices, [depth] = op.positions(0), op.sizes(1, "a depth", 1)
    axis = positive_axis(op.options.integer(0), indices.rank + 1)
    on, off = (b.reshape(op.operand(index), ()) for index in (2, 3))
    return positions.one_hot(b, indices, depth, axis, off, on)


def arange(b: Builder, op: Operation) -> Value:
    start, stop, step = (b.reshape(op.operand(index), ()) for index in range(3))
    if not (start.is_known and stop.is_known and step.is_constant):
        raise Unsupported("bounds computed at run time")
    if start.dtype not in ("float32", "int32", "int64") or not np.isfinite(step.array) or not step.array:
        raise Error(f"it cannot count in steps of {step.array} of {start.dtype}")
    span, stride = b.compute("subtract", stop, start).array.item(), step.array.item()
    count = (
        ceil_div(span if stride > 0 else -span, abs(stride))
        if start.is_integer
        else size_formula(_count, span, stride)
    )
    b.require.at_least(count, 0, "its step leads away from its limit")
    return positions.arange(b, start, step, count)


def _count(span: float, step: float) -> int:
    quotient = float(np.float32(span) / np.float32(step))
    return math.ceil(quotient) if math.isfinite(quotient) else -1
