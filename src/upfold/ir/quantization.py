"""How 8-bit values stand for real ones, and the formulas that turn the one into the other."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from upfold.ir.expr.core import Expr, Term, apply, at_least, at_most
from upfold.support.errors import Error
from upfold.support.types import Array, DType


@dataclass(frozen=True, init=False)
class Quantization:
    """The value `q` stands for `(q - zero_point) * scale`. A weight's may be vectors, by output channel."""

    scale: float | tuple[float, ...]
    zero_point: int | tuple[int, ...]

    def __init__(self, scale: ArrayLike, zero_point: ArrayLike = 0) -> None:
        scales, zeros = np.asarray(scale), np.asarray(zero_point)
        if scales.dtype.kind not in "fiu" or scales.ndim > 1 or not scales.size:
            raise Error(f"scale must be a number or a vector of numbers, got {scale!r}")
        if scales.dtype != np.float32:
            with np.errstate(over="ignore"):
                scales = scales.astype(np.float32)
        if not all(0 < value < math.inf for value in scales.ravel().tolist()):
            raise Error(f"scale must be positive and finite in float32, got {scale!r}")
        if zeros.dtype.kind not in "iu" or zeros.ndim > 1 or not zeros.size:
            raise Error(f"zero_point must be an integer or a vector of integers, got {zero_point!r}")
        for name, values in (("scale", scales), ("zero_point", zeros)):
            object.__setattr__(self, name, values.item() if values.size == 1 else tuple(values.tolist()))


def multipliers(source: Quantization, weight: Quantization, output: Quantization) -> Array:
    """What turns a convolution's sums into output steps, worked out in float32."""
    x, w, y = (np.asarray(quantization.scale, np.float32) for quantization in (source, weight, output))
    with np.errstate(over="ignore"):
        result: Array = x * w / y
    if not np.isfinite(result).all():
        raise Error("input scale * weight scale / output scale is too large for float32")
    return result


def to_steps(
    steps: Expr, zero_point: Term, dtype: DType, low: int | None = None, high: int | None = None
) -> Expr:
    """`saturate(round_half_even(steps) + zero_point)`, also held between `low` and `high`."""
    limits = np.iinfo(dtype)
    least = limits.min if low is None else min(max(low, limits.min), limits.max)
    most = limits.max if high is None else min(max(high, limits.min), limits.max)
    return at_most(at_least(apply("round", steps) + zero_point, least), most)


def settled(x: Expr) -> Expr:
    """`x`, rounded to float32 here on every back end. A product that is added to something needs this."""
    return apply("settled", x)
