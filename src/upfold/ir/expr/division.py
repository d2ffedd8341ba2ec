"""When products give the very same float32 as a division by a constant."""

import math
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

_BITS = 24  # in a significand
# Within these bounds a divisor's reciprocal, and the remainder of that, are far from float32's limits.
_LEAST, _MOST = 2.0**-32, 2.0**32
# The two products err by less than 2^-46 of the quotient, which is this many units of 2^-49.
_REACH = 8


def has_exact_reciprocal(divisors: ArrayLike) -> bool:
    """Whether all are moderate powers of two."""
    magnitudes = np.abs(divisors)
    return bool(np.all((np.frexp(magnitudes)[0] == 0.5) & (magnitudes >= _LEAST) & (magnitudes <= _MOST)))


@lru_cache(maxsize=1024)
def split_reciprocal(divisor: float) -> tuple[float, float] | None:
    """`high` and `low` such that `fma(x, high, x * low)` is `x / divisor`, unless `x * low` underflows.

    Both have the divisor's sign, so infinities and zeros come out right. None if no such pair is found.
    """
    if not _LEAST <= abs(divisor) <= _MOST:
        return None
    fraction, exponent = math.frexp(_rounded(abs(divisor)))
    whole = int(fraction * 2**_BITS)
    if fraction == 0.5:
        return None  # `low` would be zero, and make NaN of an infinity
    high = Fraction(2 ** (2 * _BITS - 1) // whole, 2 ** (2 * _BITS - 1))
    low = Fraction(_rounded(Fraction(1, whole) - high))
    for x, tie in _nearly_tied(whole):
        if (x * high + Fraction(_rounded(x * low)) - tie) * (Fraction(x, whole) - tie) <= 0:
            return None
    scale = math.copysign(2.0 ** (_BITS - exponent), divisor)
    return float(high) * scale, float(low) * scale


def _nearly_tied(divisor: int) -> Iterator[tuple[int, Fraction]]:
    """The significands whose quotient is within reach of a point halfway between two floats, and that point.

    Such a point is `odd / 2^shift`, so they are the solutions of `divisor * odd = x * 2^shift + gap`.
    """
    twos = divisor & -divisor
    for shift in (_BITS, _BITS + 1):
        period = 2**shift // twos
        inverse = pow(divisor // twos, -1, period)
        for gap in (gap for gap in range(-_REACH, _REACH + 1) if gap and gap % twos == 0):
            for odd in range(gap // twos * inverse % period, 2 ** (_BITS + 1), period):
                x = (divisor * odd - gap) >> shift
                if odd % 2 and odd > 2**_BITS and x.bit_length() == _BITS:
                    yield x, Fraction(odd, 2**shift)


def _rounded(value: float | Fraction) -> float:
    return float(np.float32(float(value)))
