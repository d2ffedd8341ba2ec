"""Scaled dot-product attention, and rotary position embeddings."""

import math
import operator
from typing import NamedTuple

from upfold.ir.builder import Builder
from upfold.ir.composites import norms
from upfold.ir.composites.positions import iota
from upfold.ir.composites.products import matmul, transpose_matrices
from upfold.ir.composites.shaping import unsqueeze
from upfold.ir.dims import Size
from upfold.ir.expr import functions
from upfold.ir.expr.arithmetic import quotient
from upfold.ir.expr.core import Expr, where, where_less
from upfold.ir.ops.base import with_item
from upfold.ir.ops.indexing import Gather
from upfold.ir.ops.pad import Pad
from upfold.ir.values import Value, constant
from upfold.support.errors import Error, Unsupported


class Attended(NamedTuple):
    """The result, and the matrices on the way to it. Those that nothing reads cost nothing."""

    output: Value
    scores: Value
    capped: Value
    masked: Value
    weights: Value


def attention(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    *masks: Value,
    scale: float | None = None,
    causal: bool = False,
    softcap: float = 0.0,
) -> Attended:
    """Of (..., heads, length, depth). Runs of neighbouring query heads may share a head of keys and values.

    A float mask is added to the scores, and any other says which keys count. A query that is left with none
    gives zeros. With `causal`, query `i` sees the keys up to `i`.
    """
    if min(query.rank, key.rank, value.rank) < 2:
        raise Error(f"attention needs matrices, got shapes {query.shape}, {key.shape} and {value.shape}")
    if scale is None:
        if not isinstance(depth := query.shape[-1], int):
            raise Unsupported("heads of a free size, and no scale")
        scale = usual_scale(depth)
    if min(query.rank, key.rank) > 2 and key.shape[-3] != 1 and query.shape[-3] not in (1, key.shape[-3]):
        heads, groups = query.shape[-3], key.shape[-3]
        b.require.at_least(groups, 1, "{} heads cannot share {}", heads, groups)
        b.require.equal(heads % groups, 0, "{} heads cannot share {}", heads, groups)
        shared = (unsqueeze(b, x, [x.rank - 2]) for x in (key, value))
        query, *own = (_by_group(b, x, heads, groups) for x in (query, *masks))
        results = attention(b, query, *shared, *own, scale=scale, causal=causal, softcap=softcap)
        return Attended(*(b.reshape(y, (*y.shape[:-4], heads, *y.shape[-2:])) for y in results))
    scores = matmul(b, query, transpose_matrices(b, key))
    scores = capped = scores if scale == 1 else b.map(operator.mul, scores, scale)
    if softcap:
        capped = b.map(lambda s: functions.tanh(s / softcap) * softcap, scores)
    masked = capped
    queries, keys = scores.shape[-2:]
    for mask in (*masks, band_mask(b, queries, keys, 0, None, 0)) if causal else masks:
        masked = b.map(operator.add if "float" in mask.dtype else _unless_hidden, masked, mask)
    hides = not all(mask.is_constant and "float" in mask.dtype and mask.is_finite for mask in masks)
    weights = (norms.masked_softmax if hides else norms.softmax)(b, masked, [masked.rank - 1])
    return Attended(matmul(b, weights, value), scores, capped, masked, weights)


def usual_scale(depth: int) -> float:
    return 1 / math.sqrt(max(depth, 1))


def band_mask(
    b: Builder, queries: Size, keys: Size, offset: Value | Size, behind: int | None, ahead: int | None
) -> Value:
    """A float mask by which query `i` sees the keys from `behind` to `ahead` of key `i + offset`."""
    rows, columns = iota(b, queries, 0, 2), iota(b, keys)
    shift = offset if isinstance(offset, Value) else constant(offset)

    def hide(row: Expr, column: Expr, shift: Expr) -> Expr:
        distance = column - (row + shift)
        early = 0.0 if behind is None else where_less(distance, -behind, -math.inf, 0.0)
        return where_less(math.inf if ahead is None else ahead, distance, -math.inf, early)

    return b.map(hide, rows, columns, shift, dtype="float32")


def rotate(b: Builder, x: Value, cosines: Value, sines: Value, interleaved: bool) -> Value:
    """Turns pairs along the last axis: neighbours if `interleaved`, and else one from each half."""
    axis, size = x.rank - 1, x.shape[-1]
    if not interleaved:
        terms = (*(b.slice(x, axis, start, size // 2) for start in (0, size // 2)), cosines, sines)
        first = b.map(lambda u, v, cos, sin: u * cos - v * sin, *terms)
        return b.concat([first, b.map(lambda u, v, cos, sin: u * sin + v * cos, *terms)], axis)
    # Each element reads both neighbours, so that no kernel has to take every other one.
    padded, places = b.add(Pad(with_item([(0, 0)] * x.rank, axis, (1, 1))), x), iota(b, size)
    pairs = b.map(lambda place: quotient(place, 2), places)
    factors = (b.add(Gather(t.rank - 1), t, b.raise_rank(pairs, t.rank)) for t in (cosines, sines))
    neighbours = (b.slice(padded, axis, start, size) for start in (0, 2))

    def turn(x: Expr, left: Expr, right: Expr, cos: Expr, sin: Expr, odd: Expr) -> Expr:
        return x * cos + where(odd, left, -right) * sin

    return b.map(turn, x, *neighbours, *factors, b.map(lambda place: (place & 1) > 0, places))


def _unless_hidden(score: Expr, seen: Expr) -> Expr:
    return where_less(0.0, seen, score, -math.inf)


def _by_group(b: Builder, x: Value, heads: Size, groups: Size) -> Value:
    """With two axes for the heads, along the second of which keys and values broadcast."""
    if x.rank < 3:
        return x
    if x.shape[-3] == 1:
        return unsqueeze(b, x, [x.rank - 2])
    x = b.broadcast(x, with_item(x.shape, x.rank - 3, heads))
    return b.reshape(x, (*x.shape[:-3], groups, heads // groups, *x.shape[-2:]))
