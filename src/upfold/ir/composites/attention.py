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
from upfold.ir.expr.core import Expr, where_less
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
            raise Unsupported("attention with heads of a free size, and no scale")
        scale = 1 / math.sqrt(max(depth, 1))
    scores = _grouped_product(b, query, transpose_matrices(b, key))
    scores = capped = scores if scale == 1 else b.map(operator.mul, scores, scale)
    if softcap:
        capped = b.map(lambda s: functions.tanh(s / softcap) * softcap, scores)
    masked = capped
    for mask in (*masks, band_mask(b, *scores.shape[-2:], 0, None, 0)) if causal else masks:
        masked = b.map(operator.add if "float" in mask.dtype else _unless_hidden, masked, mask)
    hides = not all(mask.is_constant and "float" in mask.dtype and mask.is_finite for mask in masks)
    weights = (norms.masked_softmax if hides else norms.softmax)(b, masked, [masked.rank - 1])
    return Attended(_grouped_product(b, weights, value), scores, capped, masked, weights)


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
    axis, half = x.rank - 1, x.shape[-1] // 2
    second_start, step = (1, 2) if interleaved else (half, 1)
    terms = (b.slice(x, axis, 0, half, step), b.slice(x, axis, second_start, half, step), cosines, sines)
    parts = [
        b.map(lambda u, v, cos, sin: u * cos - v * sin, *terms),
        b.map(lambda u, v, cos, sin: u * sin + v * cos, *terms),
    ]
    if not interleaved:
        return b.concat(parts, axis)
    return b.reshape(b.concat([unsqueeze(b, part, [x.rank]) for part in parts], x.rank), x.shape)


def _unless_hidden(score: Expr, seen: Expr) -> Expr:
    return where_less(0.0, seen, score, -math.inf)


def _grouped_product(b: Builder, x: Value, y: Value) -> Value:
    """The heads of `x` that share one of `y` are taken as more rows, so `y` is never repeated."""
    if min(x.rank, y.rank) < 3 or y.shape[-3] == 1 or x.shape[-3] in (1, y.shape[-3]):
        return matmul(b, x, y)
    (*batch, heads, rows, depth), groups = x.shape, y.shape[-3]
    b.require.at_least(groups, 1, "{} heads cannot share {}", heads, groups)
    b.require.equal(heads % groups, 0, "{} heads cannot share {}", heads, groups)
    result = matmul(b, b.reshape(x, (*batch, groups, heads // groups * rows, depth)), y)
    return b.reshape(result, (*result.shape[:-3], heads, rows, y.shape[-1]))
