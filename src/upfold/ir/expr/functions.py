"""Elementary functions and activations, built from the primitives.

They are inlined into stores, so each is as short as an error of a few roundings allows. NaN passes on,
and infinities give what PyTorch gives. Results below twice the smallest normal may come out as zero.

The coefficients, lowest power first, minimize the largest relative error on the range that is stated. They
come from Lawson's iteration (least squares, reweighted by the error) on 1000 Chebyshev points in float64,
with a rational function made linear by the previous round's denominator.
"""

import math
from collections.abc import Sequence

from upfold.ir.expr.core import (
    Expr,
    Scalar,
    Term,
    apply,
    at_least,
    at_most,
    bits_as,
    convert,
    equal,
    promoted,
    where_less,
    width,
)
from upfold.ir.expr.precision import LN2_HIGH, LN2_LOW, PRECISIONS, Precision
from upfold.support.errors import Unsupported

SELU_ALPHA = 1.6732632423543772
SELU_GAMMA = 1.0507009873554805

_LARGEST_FLOAT16 = 65504.0
_EXPONENT_BITS = 0x7F800000  # of a float32

# erf(x) / x in x^2, for x up to 3.85; error 2e-8.
_ERF_NUMERATOR = (1.12837915, 0.187899883, 0.0524799876, 0.00367402132, 0.00028567638, 2.10825827e-06)
_ERF_DENOMINATOR = (1.0, 0.49985481, 0.113129856, 0.0147850758, 0.00114552201, 3.87317745e-05)
# tanh(x) / x in x^2, for x up to 8.4; error 2e-8.
_TANH_NUMERATOR = (1.0, 0.13419578, 0.00354161531, 2.13797395e-05, 1.44578059e-08)
_TANH_DENOMINATOR = (1.0, 0.467529018, 0.0260514316, 0.000336142381, 8.21994175e-07)


def single(x: Expr) -> Expr:
    """As the argument of a function that is only as accurate as float32."""
    if x.type == "float64":
        raise Unsupported("type float64")
    return convert(x, "float32")


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The lowest power comes first."""
    result: Expr = Scalar(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def copy_sign(size: Expr, x: Expr) -> Expr:
    """`size`, which is not negative, with the sign of `x`."""
    kind = PRECISIONS[size.type].bits
    sign_bit = bits_as(convert(x, size.type), kind) & -(1 << width(kind) - 1)
    return bits_as(bits_as(size, kind) | sign_bit, size.type)


def absolute(x: Expr) -> Expr:
    return apply("abs", x) if x.is_float else where_less(x, 0, -x, x)


def sqrt(x: Expr) -> Expr:
    return apply("sqrt", x)


def floor(x: Expr) -> Expr:
    return apply("floor", x) if x.is_float else x


def nearest(x: Expr) -> Expr:
    """The nearest whole number, with ties to even."""
    return apply("round", x) if x.is_float else x


def is_nan(x: Expr) -> Expr:
    """Not by comparing it with itself, which Mesa's compiler takes for true."""
    return ~(at_most(x, 0) < 1)


def is_inf(x: Expr) -> Expr:
    return equal(absolute(x), math.inf)


def ceil(x: Expr) -> Expr:
    return -floor(-x)


def nearest_float16(x: Expr) -> Expr:
    """What a conversion to float16 and back gives: 11 bits, and fewer below 2^-14."""
    bits = bits_as(clamp(absolute(x), 2.0**-14, 2.0**15), "int32")
    unit = bits_as(bits & _EXPONENT_BITS, "float32") * 2.0**-10
    rounded = nearest(x / unit) * unit
    return where_less(_LARGEST_FLOAT16, absolute(rounded), x * math.inf, rounded)


def sign(x: Expr) -> Expr:
    return where_less(x, 0, -1, where_less(0, x, 1, x))


def maximum(a: Expr, b: Expr) -> Expr:
    """The larger, or NaN if either is."""
    a, b = (b, a) if isinstance(a, Scalar) else (a, b)
    return _unless_nan(b, at_least(a, b))


def minimum(a: Expr, b: Expr) -> Expr:
    """The smaller, or NaN if either is."""
    a, b = (b, a) if isinstance(a, Scalar) else (a, b)
    return _unless_nan(b, at_most(a, b))


def clamp(x: Expr, low: Term | None, high: Term | None) -> Expr:
    """None leaves a side open. If the bounds cross, `high` wins."""
    x = x if low is None else at_least(x, low)
    return x if high is None else at_most(x, high)


def normalize(x: Expr, mean: Expr, scale: Expr, offset: Expr) -> Expr:
    """The mean is taken off first: if it is large, that step is exact."""
    return (x - mean) * scale + offset


def relu(x: Expr) -> Expr:
    return at_least(x, 0)


def leaky_relu(x: Expr, slope: Term) -> Expr:
    return where_less(x, 0, x * slope, x)


def thresholded_relu(x: Expr, threshold: float) -> Expr:
    return _unless_nan(x, where_less(threshold, x, x, 0.0))


def shrink(x: Expr, threshold: float, bias: float) -> Expr:
    return where_less(x, -threshold, x + bias, where_less(threshold, x, x - bias, 0))


def hard_sigmoid(x: Expr, slope: float = 1 / 6, offset: float = 0.5) -> Expr:
    return clamp(x * slope + offset, 0.0, 1.0)


def hard_swish(x: Expr) -> Expr:
    return x * hard_sigmoid(x)


def softsign(x: Expr) -> Expr:
    return x / (absolute(x) + 1.0)


def exp(x: Expr) -> Expr:
    # The largest results round to an exponent that no float has, so one factor of two is in the polynomial.
    form = _precision(x)
    return _scaled_exp(clamp(x, -form.logarithm(-0.75), form.logarithm(1.4)), offset=1)


def exp_of_negative(x: Expr) -> Expr:
    """Shorter than `exp`, and right up to 88."""
    return _scaled_exp(at_least(x, -_precision(x).logarithm(0)))


def exp_of_small(x: Expr) -> Expr:
    """For `x` within ln(2) / 2."""
    return polynomial(x, _precision(x).exp)


def power_of_two(n: Expr) -> Expr:
    """For a whole `n`. Just outside the normal exponents, it is zero or infinity."""
    if n.type == "float32":
        return apply("pow2", n)
    form = _precision(n)
    return bits_as(convert(n, form.bits) + form.bias << form.mantissa_bits, n.type)


def expm1(x: Expr) -> Expr:
    return where_less(absolute(x), 1.0, x * polynomial(x, _precision(x).expm1), exp(x) - 1.0)


def split_logarithm(x: Expr) -> tuple[Expr, Expr]:
    """Of a positive, normal `x`: a whole `n`, and `log(x / 2^n)`, which is within ln(2) / 2."""
    (x,), form = promoted(x, least="float32"), _precision(x)
    bits = bits_as(x, form.bits)
    exponent = bits - form.bits_of_sqrt_half >> form.mantissa_bits
    rest = bits_as(bits - (exponent << form.mantissa_bits), x.type)
    return convert(exponent, x.type), _twice_atanh((rest - 1.0) / (rest + 1.0))


def log(x: Expr) -> Expr:
    exponent, log_of_rest = split_logarithm(x)
    result = where_less(x, math.inf, exponent * math.log(2) + log_of_rest, x)
    return where_less(x, 2.0 ** (1 - _precision(x).bias), where_less(x, 0.0, math.nan, -math.inf), result)


def log1p(x: Expr) -> Expr:
    return where_less(absolute(x), 0.5, _log1p_of_small(x), log(x + 1.0))


def sinh(x: Expr) -> Expr:
    small, half = x * polynomial(x * x, _precision(x).expm1[::2]), _half_exp(absolute(x))
    return where_less(absolute(x), 1.0, small, copy_sign(half - 0.25 / half, x))


def cosh(x: Expr) -> Expr:
    half = _half_exp(absolute(x))
    return half + 0.25 / half


def asinh(x: Expr) -> Expr:
    size, square = absolute(x), x * x
    return copy_sign(_inverse_hyperbolic(size, size + square / (sqrt(square + 1.0) + 1.0)), x)


def acosh(x: Expr) -> Expr:
    above = x - 1.0
    return where_less(x, 1.0, math.nan, _inverse_hyperbolic(x, above + sqrt(above * (x + 1.0))))


def atanh(x: Expr) -> Expr:
    size = absolute(x)
    return copy_sign(log1p((size + size) / (1.0 - size)) * 0.5, x)


def sigmoid(x: Expr) -> Expr:
    return 1.0 / _over_sigmoid(x)


def silu(x: Expr, sharpness: float = 1.0) -> Expr:
    """x * sigmoid(sharpness * x)."""
    return x / _over_sigmoid(x if sharpness == 1 else x * sharpness)


def tanh(x: Expr) -> Expr:
    if x.type == "float64":
        below_one = expm1(absolute(x) * -2.0)
        return copy_sign(absolute(below_one) / (below_one + 2.0), x)
    return _saturating_odd_rational(x, _TANH_NUMERATOR, _TANH_DENOMINATOR, 8.4)


def erf(x: Expr) -> Expr:
    return _saturating_odd_rational(x, _ERF_NUMERATOR, _ERF_DENOMINATOR, 3.85)


def gelu(x: Expr) -> Expr:
    return x * (erf(x * math.sqrt(0.5)) * 0.5 + 0.5)


def gelu_tanh(x: Expr) -> Expr:
    # (1 + tanh(u)) / 2 is sigmoid(2 u).
    factor = 2 * math.sqrt(2 / math.pi)
    return x / _over_sigmoid(x * (x * x * (0.044715 * factor) + factor))


def elu(x: Expr, alpha: float = 1.0) -> Expr:
    return where_less(x, 0.0, expm1(x) * alpha, x)


def selu(x: Expr, alpha: float = SELU_ALPHA, gamma: float = SELU_GAMMA) -> Expr:
    return elu(x, alpha) * gamma


def celu(x: Expr, alpha: float = 1.0) -> Expr:
    """For a positive `alpha`."""
    return where_less(x, 0.0, expm1(x / alpha) * alpha, x)


def softplus(x: Expr) -> Expr:
    return relu(x) + _log1p_of_small(exp_of_negative(-absolute(x)))


def mish(x: Expr) -> Expr:
    # tanh(log(1 + e)) is n / (n + 2) with n = e (e + 2), and has reached 1 long before n overflows.
    power = exp_of_negative(at_most(x, 20.0))
    n = power * (power + 2.0)
    return x * (n / (n + 2.0))


def _unless_nan(x: Expr, otherwise: Expr) -> Expr:
    """`x` where it is NaN."""
    if not x.is_float or (isinstance(x, Scalar) and not math.isnan(x.value)):
        return otherwise
    return where_less(at_most(x, 0.0), 1.0, otherwise, x)


def _precision(x: Expr) -> Precision:
    return PRECISIONS[x.type if x.is_float else "float32"]


def _scaled_exp(x: Expr, offset: int = 0, factor: float = 1.0, sign: int = 1) -> Expr:
    """`factor * exp(sign * x)` as a polynomial times `2^(n - offset)`, which `power_of_two` must take."""
    n = nearest(x * (sign * math.log2(math.e)))
    remainder = n * (-sign * LN2_LOW) + (n * (-sign * LN2_HIGH) + x)
    coefficients = [c * sign**i * factor * 2**offset for i, c in enumerate(_precision(x).exp)]
    return polynomial(remainder, coefficients) * power_of_two(n - offset if offset else n)


def _over_sigmoid(x: Expr) -> Expr:
    """1 + exp(-x). It is infinite a little early, where its reciprocal is subnormal."""
    form = _precision(x)
    return _scaled_exp(clamp(x, -form.logarithm(1), form.logarithm(0)), sign=-1) + 1.0


def _half_exp(x: Expr) -> Expr:
    """For an `x` that is not negative."""
    return _scaled_exp(at_most(x, _precision(x).logarithm(2.2)), offset=2, factor=0.5)


def _log1p_of_small(x: Expr) -> Expr:
    """For `x` from -1/2 to 1. It is 2 atanh(x / (2 + x)), which loses nothing when `x` is tiny."""
    return _twice_atanh(x / (x + 2.0))


def _inverse_hyperbolic(x: Expr, excess: Expr) -> Expr:
    """log(1 + excess), which becomes log(2 x) long before the square in `excess` overflows."""
    result = log1p(where_less(x, 1e9, excess, x - 1.0))
    return where_less(x, 1e9, result, result + math.log(2))


def _twice_atanh(s: Expr) -> Expr:
    return s * polynomial(s * s, _precision(s).atanh)


def _saturating_odd_rational(
    x: Expr, numerator: tuple[float, ...], denominator: tuple[float, ...], limit: float
) -> Expr:
    """Past `limit` the ratio stops changing, so the result grows into the clamp and is exactly 1 or -1."""
    x = single(x)
    square = at_most(x * x, limit * limit)
    return clamp(x * polynomial(square, numerator) / polynomial(square, denominator), -1.0, 1.0)
