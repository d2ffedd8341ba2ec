"""Converters for the operators that count, rank and find positions."""

from collections.abc import Sequence
from fractions import Fraction
from math import ceil, isfinite
from typing import Any, Literal, cast

import numpy as np

from upfold.frontends.axes import positive_axis
from upfold.frontends.onnx.call import Call
from upfold.frontends.onnx.file import numpy_type
from upfold.frontends.onnx.table import Operator
from upfold.frontends.refusals import Malformed
from upfold.ir.builder import Builder
from upfold.ir.composites import indexing, positions, ranking, selecting
from upfold.ir.composites.shaping import flatten
from upfold.ir.dims import Size, maximum, product, size_formula
from upfold.ir.expr.core import at_least, at_most, where
from upfold.ir.ops.scan import Scan
from upfold.ir.values import Value, constant
from upfold.support.integers import ceil_div
from upfold.support.types import DType


def range_(b: Builder, node: Call) -> Value:
    node.alike(3)
    start, limit, delta = (_one(node.known(index, "bounds"), "each bound") for index in range(3))
    count: Size
    if node.value().is_integer and isinstance(delta, int) and delta:
        count = maximum(ceil_div(limit - start if delta > 0 else start - limit, abs(delta)), 0)
    else:
        count = size_formula(_count, start, limit, delta, natural=True)
    return positions.arange(b, _scalar(b, node, 0), _scalar(b, node, 2), count)


def _count(start: float, limit: float, delta: float) -> int:
    if not delta or not isfinite((limit - start) / delta):
        raise Malformed(f"a range cannot go from {start} to {limit} in steps of {delta}")
    return max(ceil((Fraction(limit) - Fraction(start)) / delta), 0)


def trilu(b: Builder, node: Call) -> Value:
    upper, x = node.flag("upper", True), node.value()
    diagonal = _scalar(b, node, 1) if node.has_input(1) else constant(0)
    if x.rank < 2 or not diagonal.is_integer:
        raise Malformed(f"it needs matrices and an integer, got shape {x.shape} and type {diagonal.dtype}")
    return positions.triangle(b, x, diagonal, upper)


def eye_like(b: Builder, node: Call) -> Value:
    diagonal, x = node.integer("k", 0), node.value()
    if x.rank != 2:
        raise Malformed(f"it needs a matrix, got shape {x.shape}")
    dtype = cast(DType, numpy_type(node.integer("dtype")).name) if "dtype" in node.attributes else x.dtype
    return positions.eye(b, x.shape, constant(diagonal), dtype)


def one_hot(b: Builder, node: Call) -> Value:
    axis, values = positive_axis(node.integer("axis", -1), node.value().rank + 1), node.value(2)
    b.require.same_shape(values.shape, (2,), "it needs two values, got shape {}", values.shape)
    node.known(1, "a depth")
    depth = _one(b.cast(node.value(1), "int64").array, "the depth")
    b.require.at_least(depth, 1, "the depth must be positive, got {}", depth)
    indices = b.cast(node.value(), "int64")
    if node.file.opset >= 11 or node.file.like_onnxruntime:  # before, a negative index is out of range
        indices = b.map(lambda i, n: where(i < 0, i + n, i), indices, constant(depth, "int64"))
    return positions.one_hot(b, indices, depth, axis, *(b.slice(values, 0, i, 1) for i in range(2)))


def cumulative(b: Builder, node: Call) -> Value:
    operation: Literal["add", "multiply"] = "add" if node.op_type == "CumSum" else "multiply"
    exclusive, reverse, x = node.flag("exclusive"), node.flag("reverse"), _numbers(node)
    if len(axes := node.indices(1, "an axis") or []) != 1:
        raise Malformed(f"it needs one axis, got {axes}")
    return b.add(Scan(positive_axis(axes[0], x.rank), operation, exclusive, reverse), x)


def log_cum_sum_exp(b: Builder, node: Call) -> Value:
    axis, x = node.integer("axis", 0), _numbers(node)
    return positions.running_log_sum_exp(b, x, positive_axis(axis, x.rank))


def arg_extreme(b: Builder, node: Call) -> Value:
    axis, keep, last = node.integer("axis", 0), node.flag("keepdims", True), node.flag("select_last_index")
    x = node.value()
    return ranking.arg_extreme(b, x, positive_axis(axis, x.rank), node.op_type == "ArgMax", keep, last)


def hardmax(b: Builder, node: Call) -> Value:
    flattens, x = node.file.opset < 13, node.value()
    axis = positive_axis(node.integer("axis", 1 if flattens else -1), x.rank)
    if 0 in x.shape:
        return x
    lines, axis = (flatten(b, x, axis), 1) if flattens else (x, axis)
    winners = ranking.arg_extreme(b, lines, axis, keep_axis=False)
    off, on = (constant(value, x.dtype) for value in (0, 1))
    return b.reshape(positions.one_hot(b, winners, lines.shape[axis], axis, off, on), x.shape)


def top_k(b: Builder, node: Call) -> Sequence[Value]:
    node.flag("sorted", True)  # with 0, any order will do
    largest, x = node.flag("largest", True), node.value()
    axis = positive_axis(node.integer("axis", -1), x.rank)
    counts = [node.integer("k")] if "k" in node.attributes else node.sizes(1, "k")
    if len(counts) != 1:
        raise Malformed(f"k must be one number, got {counts}")
    return ranking.top_k(b, x, axis, counts[0], largest)


def nonzero(b: Builder, node: Call) -> Value:
    return selecting.nonzero(b, node.value(), node.size_of)


def compress(b: Builder, node: Call) -> Value:
    (x, axis), condition = _along_axis_or_flat(b, node), node.value(1)
    if (condition.dtype, condition.rank) != ("bool", 1):
        raise Malformed(f"the condition must be a list of type bool, got {condition.dtype} {condition.shape}")
    return indexing.take(b, x, selecting.flat_nonzero(b, condition, node.size_of), axis)


def unique(b: Builder, node: Call) -> Sequence[Value]:
    sort, (x, axis) = node.flag("sorted", True), _along_axis_or_flat(b, node)
    return selecting.unique(b, x, axis, node.size_of, sort)


def non_max_suppression(b: Builder, node: Call) -> Value:
    centered, boxes, scores = node.flag("center_point_box"), b.cast(node.real(), "float32"), node.real(1)
    wanted = (scores.shape[0], scores.shape[2], 4) if scores.rank == 3 else ()
    b.require.same_shape(boxes.shape, wanted, "boxes {} do not suit scores {}", boxes.shape, scores.shape)
    most = _one(np.array(node.sizes(2, "a count"), object), "the count") if node.has_input(2) else 0
    allowed = b.cast(_scalar(b, node, 3), "float32") if node.has_input(3) else constant(0, "float32")
    first, second = (b.slice(boxes, 2, start, 2) for start in (0, 2))
    ends = (
        [lambda at, size: at - size / 2, lambda at, size: at + size / 2] if centered else [at_most, at_least]
    )
    corners = b.concat([b.map(end, first, second) for end in ends], 2)
    least_score = _scalar(b, node, 4) if node.has_input(4) else None
    return selecting.non_max_suppression(
        b, corners, scores, maximum(most, 0), allowed, least_score, node.size_of
    )


def _along_axis_or_flat(b: Builder, node: Call) -> tuple[Value, int]:
    x = node.value()
    if "axis" in node.attributes:
        return x, positive_axis(node.integer("axis"), x.rank)
    return b.reshape(x, [product(x.shape)]), 0


def _numbers(node: Call) -> Value:
    if (x := node.value()).dtype == "bool":
        raise Malformed("it needs numbers, got the type bool")
    return x


def _scalar(b: Builder, node: Call, index: int) -> Value:
    return b.reshape(node.value(index), ())


def _one(values: Any, role: str) -> Any:
    if values.size != 1:
        raise Malformed(f"{role} must be one number, got shape {values.shape}")
    return values.item()


_ARG_EXTREME = Operator(arg_extreme, ("axis", "keepdims", "select_last_index"))
_CUMULATIVE = Operator(cumulative, ("exclusive", "reverse"), 2)

OPERATORS = {
    "ArgMax": _ARG_EXTREME,
    "ArgMin": _ARG_EXTREME,
    "Compress": Operator(compress, ("axis",), 2),
    "CumProd": _CUMULATIVE,
    "CumSum": _CUMULATIVE,
    "EyeLike": Operator(eye_like, ("dtype", "k")),
    "Hardmax": Operator(hardmax, ("axis",)),
    "LogCumSumExp": Operator(log_cum_sum_exp, ("axis",)),
    "NonMaxSuppression": Operator(non_max_suppression, ("center_point_box",), 5),
    "NonZero": Operator(nonzero),
    "OneHot": Operator(one_hot, ("axis",), 3),
    "Range": Operator(range_, ("stash_type",), 3),
    "TopK": Operator(top_k, ("axis", "k", "largest", "sorted"), 2),
    "Trilu": Operator(trilu, ("upper",), 2),
    "Unique": Operator(unique, ("axis", "sorted")),
}
