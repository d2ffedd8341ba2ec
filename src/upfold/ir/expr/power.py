"""Powers, with C's special cases. The result has the base's type."""

import math

from upfold.ir.expr import functions
from upfold.ir.expr.core import (
    Expr,
    Scalar,
    Term,
    as_expr,
    bits_as,
    convert,
    equal,
    where,
    where_less,
    width,
)
from upfold.ir.expr.functions import absolute, clamp, copy_sign, floor, nearest, power_of_two
from upfold.ir.expr.precision import PRECISIONS

# Whole exponents of so many bits are multiplied out, which is exact where float32 holds the result.
# With more, the errors of the products would pass that of a logarithm.
_MULTIPLIED_BITS = 4
_HUGE_EXPONENT = 2.0**64  # takes the floats nearest to 1 out of range
_EXPONENT_BITS = 12  # at most


def power(x: Expr, exponent: Term) -> Expr:
    """An integer's power wraps around, and is cut toward zero."""
    y = as_expr(exponent)
    if isinstance(y, Scalar) and (short := _to_constant(x, y.value)):
        return short
    if x.is_float:
        return _of_floats(x, convert(y, x.type))
    if not y.is_float:
        return _of_integers(x, y)
    real = _of_floats(convert(x, "float32"), convert(y, "float32"))
    # The root of a square must not fall just short of a whole number.
    real = where_less(absolute(real - nearest(real)), absolute(real) * 1e-6, nearest(real), real)
    return where(equal(floor(y), y), _of_integers(x, convert(y, "int32")), convert(real, x.type))


def _to_constant(x: Expr, y: float) -> Expr | None:
    if abs(y) == 0.5 and x.is_float:
        # Unlike a square root, it takes -0 for 0, and -inf for inf.
        root = where(equal(x, -math.inf), math.inf, absolute(functions.sqrt(x)))
        return root if y > 0 else 1.0 / root
    most = 2**_MULTIPLIED_BITS if x.is_float else 2**64
    if not float(y).is_integer() or not (-most if x.is_float else 0) <= y <= most:
        return None
    return _multiplied(x, int(y)) if y >= 0 else 1.0 / _multiplied(x, -int(y))


def _multiplied(x: Expr, count: int) -> Expr:
    if count < 2:
        return x if count else where_less(x, x, x, 1)  # a map must read its input
    root = _multiplied(x, count // 2)
    return root * root * x if count % 2 else root * root


def _by_squaring(x: Expr, y: Expr, bits: int) -> Expr:
    result = where(y & 1, x, 1)
    for bit in range(1, bits):
        x = x * x
        result = where(y >> bit & 1, result * x, result)
    return result


def _of_integers(x: Expr, y: Expr) -> Expr:
    return where((y < 0) & ~equal(absolute(x), 1), 0, _by_squaring(x, y, width(y.type)))


def _of_floats(x: Expr, y: Expr) -> Expr:
    size, is_whole = absolute(x), equal(floor(y), y)
    result = _of_positive(size, clamp(y, -_HUGE_EXPONENT, _HUGE_EXPONENT))
    result = where(equal(size, 0), where_less(y, 0, math.inf, where_less(0, y, 0, y)), result)
    result = where(equal(size, math.inf), where_less(y, 0, 0, y * math.inf), result)
    result = where(is_whole & (floor(y * 0.5) * 2.0 < y), copy_sign(result, x), result)
    result = where(~is_whole & (x < 0) & (x > -math.inf) | functions.is_nan(x), math.nan, result)
    is_small = is_whole & (y > -1) & (y < 2**_MULTIPLIED_BITS)
    result = where(is_small, _by_squaring(x, convert(y, "int32"), _MULTIPLIED_BITS), result)
    return where(equal(x, 1), 1, result)


def _of_positive(x: Expr, y: Expr) -> Expr:
    """2 ** (y * log2(x)). The large part of that product is exact, or its error would be the result's."""
    exponent, log_of_rest = functions.split_logarithm(x)
    form = PRECISIONS[x.type]
    high = bits_as(bits_as(y, form.bits) & -(1 << _EXPONENT_BITS), x.type)
    whole = nearest(large := high * exponent)
    rest = (y - high) * exponent + (large - whole) + y * log_of_rest * math.log2(math.e)
    whole, rest = clamp(whole + nearest(rest), 2 - 2 * form.bias, 2 * form.bias), rest - nearest(rest)
    half = floor(whole * 0.5)
    return functions.exp_of_small(rest * math.log(2)) * power_of_two(half) * power_of_two(whole - half)
