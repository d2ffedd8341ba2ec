"""Angles, in float32. The coefficients come from the same fit as those in `functions.py`."""

import math

from upfold.ir.expr.core import Expr, Scalar, apply, bits_as, equal, where, where_less
from upfold.ir.expr.functions import absolute, copy_sign, polynomial, single, sqrt

# atan(t) / t in t^2, for t up to 1; error 2e-8.
_ATAN = (
    *(1.0, -0.333331527, 0.199937728, -0.142110551, 0.106660039),
    *(-0.075522127, 0.0432118421, -0.0163679165, 0.00292068937),
)


def sin(x: Expr) -> Expr:
    return apply("sin", single(x))


def cos(x: Expr) -> Expr:
    return apply("cos", single(x))


def tan(x: Expr) -> Expr:
    return sin(x) / cos(x)


def asin(x: Expr) -> Expr:
    return copy_sign(_acute(absolute(x), _other_leg(x)), x)


def acos(x: Expr) -> Expr:
    angle = _acute(_other_leg(x), absolute(x))
    return where_less(x, 0, math.pi - angle, angle)


def atan(x: Expr) -> Expr:
    return copy_sign(_acute(absolute(x), Scalar(1.0)), x)


def atan2(y: Expr, x: Expr) -> Expr:
    """As C's, for zeros of either sign and infinities too."""
    y, x = single(y), single(x)
    rise, run = absolute(y), absolute(x)
    angle = where(equal(rise, run), where_less(0, rise, math.pi / 4, 0), _acute(rise, run))
    return copy_sign(where_less(bits_as(x, "int32"), 0, math.pi - angle, angle), y)


def _other_leg(x: Expr) -> Expr:
    return sqrt((1.0 - x) * (x + 1.0))


def _acute(rise: Expr, run: Expr) -> Expr:
    """The angle of a slope whose sides are not negative."""
    ratio = single(where_less(run, rise, run, rise)) / where_less(run, rise, rise, run)
    angle = ratio * polynomial(ratio * ratio, _ATAN)
    return where_less(run, rise, math.pi / 2 - angle, angle)
