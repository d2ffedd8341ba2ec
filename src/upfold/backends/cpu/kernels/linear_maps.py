"""Multiplies vectors by small constant matrices, using the symmetry of Cook-Toom's pairs of points."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.llvm.values import Float, Int
from upfold.support.types import Array

# Integers can only take matrices of whole numbers.
V = TypeVar("V", Float, Int)


def multiply(k: Builder, matrix: Array, values: Sequence[V]) -> list[V]:
    """matrix @ values."""
    matrix, values = _merge_columns(matrix), _merge_values(matrix, values)
    results: list[V] = []
    while len(results) < len(matrix):
        rows = matrix[len(results) : len(results) + 2]
        if len(rows) == 2 and _are_mirrored(*rows):
            same, opposite = (rows[0] + rows[1]) / 2, (rows[0] - rows[1]) / 2
            # With a factor taken out, one term needs no product, and the last additions take that in.
            factor = 1 if 1 in abs(opposite) else opposite[np.flatnonzero(opposite)[-1]]
            a, b = _combine(k, same, values), _combine(k, opposite / factor, values)
            results += [a + b, a - b] if factor == 1 else [_scaled(k, c, factor, a) for c in (b, -b)]
        else:
            results.append(_combine(k, rows[0], values))
    return results


def operation_count(matrix: Array) -> int:
    """About how many instructions `multiply` emits."""
    merged = _merge_columns(matrix)
    count, row = 2 * len(_mirrored_columns(matrix)), 0
    while row < len(merged):
        paired = row + 1 < len(merged) and _are_mirrored(merged[row], merged[row + 1])
        count += int(np.count_nonzero(merged[row])) - (0 if paired else 1)
        row += 1 + paired
    return count


def _are_mirrored(a: Array, b: Array) -> bool:
    """Whether the two differ only in some signs."""
    return bool((np.abs(a) == np.abs(b)).all() and (a * b > 0).any() and (a * b < 0).any())


def _mirrored_columns(matrix: Array) -> list[int]:
    return [c for c in range(matrix.shape[1] - 1) if _are_mirrored(matrix[:, c], matrix[:, c + 1])]


def _merge_columns(matrix: Array) -> Array:
    """The matrix that acts on the sum and difference of each two values whose columns are mirrored."""
    merged = matrix.copy()
    for c in _mirrored_columns(matrix):
        merged[:, c], merged[:, c + 1] = ((matrix[:, c] + sign * matrix[:, c + 1]) / 2 for sign in (1, -1))
    return merged


def _merge_values(matrix: Array, values: Sequence[V]) -> list[V]:
    merged = list(values)
    for c in _mirrored_columns(matrix):
        merged[c : c + 2] = values[c] + values[c + 1], values[c] - values[c + 1]
    return merged


def _combine(k: Builder, factors: Array, values: Sequence[V]) -> V:
    terms = zip(factors, values, strict=True)
    # Starting from a term whose factor is 1 saves a multiplication.
    ordered = sorted((term for term in terms if term[0]), key=lambda term: term[0] != 1)
    factor, total = ordered[0]
    if factor != 1:
        total = -total if factor == -1 else _scaled(k, total, factor, None)
    for factor, value in ordered[1:]:
        if abs(factor) == 1:
            total = total + value if factor > 0 else total - value
        else:
            total = _scaled(k, value, factor, total)
    return total


def _scaled(k: Builder, value: V, factor: float, addend: V | None) -> V:
    if isinstance(value, Int):
        return value * int(factor) if addend is None else addend + value * int(factor)
    return value * k.factor(factor) if addend is None else addend.plus_product(value, k.factor(factor))
