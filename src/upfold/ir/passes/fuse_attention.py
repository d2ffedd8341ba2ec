"""Find a product, a softmax and a product, however a file spelled them, so that no score reaches memory."""

from dataclasses import replace
from functools import partial
from itertools import product

from upfold.ir.composites.products import transpose_matrices
from upfold.ir.expr import functions
from upfold.ir.expr.core import (
    Apply,
    Expr,
    Operand,
    Scalar,
    Spellings,
    at_least,
    substitute,
    where,
    where_less,
)
from upfold.ir.graph import Graph, Node
from upfold.ir.ops.attention import Attention
from upfold.ir.ops.base import with_item
from upfold.ir.ops.dot import Dot
from upfold.ir.ops.map import Map
from upfold.ir.ops.reduce import Reduce, Statistic
from upfold.ir.ops.view import Reshape, Transpose
from upfold.ir.passes.base import Rewriter, graph_pass
from upfold.ir.values import Value
from upfold.support.types import LARGEST_FLOAT32

_X, _Y = Operand(0), Operand(1)
_RATIO = _X / _Y
_TINY_TOTAL = 2.0**-100  # below any sum of weights but zero, however a kernel has scaled them
# Each softmax as its exponent and its result, with the quotient that gives the same after the second product.
_FORMS = (
    (_X - _Y, _RATIO, _RATIO),
    (_X - at_least(_Y, -LARGEST_FLOAT32), _X / at_least(_Y, 1.0), _X / at_least(_Y, _TINY_TOTAL)),
    (_X - _Y, where(functions.is_nan(_RATIO), 0.0, _RATIO), where_less(0.0, _Y, _RATIO, 0.0)),
)
_EXACT_IN_FLOAT32 = ("float32", "float16", "bool", "uint8", "int8")
# A scale beyond this, or its reciprocal, might overflow on the queries where it would not on the keys.
_MOST_SCALE = 2.0**10


@graph_pass()
def fuse_attention(graph: Graph) -> Graph:
    if not any(isinstance(node.op, Dot) for node in graph.nodes):
        return graph
    b = Rewriter(graph)
    return b.run(lambda node: fused_attention(b, node) or _transposed(b, node))


def fused_attention(b: Rewriter, node: Node) -> Value | None:
    if not (isinstance(node.op, Dot) and (softmax := _softmax(b, node.inputs[0]))):
        return None
    (scores, quotient, parts), values = softmax, node.inputs[1]
    score: Expr = _X
    operands: list[Value] = []
    first = b.producer(scores)
    if first and isinstance(first.op, Map):
        products = [x for x in first.inputs if (feeder := b.feeder(x)) and isinstance(feeder.op, Dot)]
        if not products:
            return None
        operands = list(dict.fromkeys([products[0], *first.inputs]))
        score = substitute(first.op.expr, [Operand(operands.index(x)) for x in first.inputs])
        parts, first = [first, *parts], b.producer(operands.pop(0))
    if not (first and isinstance(first.op, Dot) and all(x.dtype in _EXACT_IN_FLOAT32 for x in operands)):
        return None
    tensors = (*first.inputs, values, *(part.output for part in (first, *parts, node)))
    if any(x.dtype != "float32" for x in tensors):
        return None
    for part in reversed((first, *parts)):
        b.merge_labels(part.labels)
    (queries, one), (keys, other) = map(partial(_unscaled, b), first.inputs)
    # A mask's free sizes have symbols of their own, so a lone query or key may be repeated to match them.
    queries = b.broadcast(queries, with_item(queries.shape, queries.rank - 2, scores.shape[-2]))
    keys = b.broadcast(keys, (*keys.shape[:-1], scores.shape[-1]))
    op = Attention(values.rank - 2, one * other, score, quotient)
    return b.add(op, queries, transpose_matrices(b, keys), values, *operands)


def _softmax(b: Rewriter, weights: Value) -> tuple[Value, Expr, list[Node]] | None:
    """The input, quotient and nodes of a softmax along the last axis, if nothing else reads its parts."""
    match b.feeder(weights):
        case Node(Map(result), (powers, total)) as last if b.uses[powers] == 2:
            pass
        case _:
            return None
    match b.producer(powers):
        case Node(Map(power), (scores, top)) as middle if b.uses[scores] == 2:
            pass
        case _:
            return None
    largest, summed = _along_rows(b, top, "max", scores), _along_rows(b, total, "sum", powers)
    if not (largest and summed):
        return None
    spelled = Spellings()
    for (exponent, last_step, quotient), exp in product(_FORMS, (functions.exp_of_negative, functions.exp)):
        if spelled(result) == spelled(last_step) and spelled(power) == spelled(exp(exponent)):
            return scores, quotient, [largest, middle, summed, last]
    return None


def _along_rows(b: Rewriter, value: Value, statistic: Statistic, source: Value) -> Node | None:
    """The node that makes `value`, if that is this statistic of `source`."""
    node = b.feeder(value)
    return (
        node
        if node and (node.op, node.inputs) == (Reduce(statistic, (source.rank - 1,)), (source,))
        else None
    )


def _unscaled(b: Rewriter, x: Value) -> tuple[Value, float]:
    """Takes a constant factor off, also from behind views."""
    match b.feeder(x):
        case Node(Map(Apply("mul" | "div" as name, (Operand(), Scalar(factor)))), (source,)) as node if (
            source.dtype == "float32" and 1 / _MOST_SCALE <= factor <= _MOST_SCALE
        ):
            b.merge_labels(node.labels)
            return source, factor if name == "mul" else 1 / factor
        case Node(Reshape() | Transpose() as view, (source,)):
            inner, factor = _unscaled(b, source)
            return (x, 1.0) if inner is source else (b.add(view, inner), factor)
    return x, 1.0


def _transposed(b: Rewriter, node: Node) -> Value | None:
    """The kernel writes the heads side by side as easily, and they then need no copy to be joined."""
    match node.op, b.feeder(node.inputs[0]):
        case Transpose(order), Node(Attention() as op, inputs, _, labels) if order[-1] == len(order) - 1:
            b.merge_labels(labels)
            return b.add(replace(op, axis=order.index(op.axis)), *[b.transpose(x, order) for x in inputs])
    return None
