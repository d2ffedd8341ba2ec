"""Elementary functions and activations, built from the primitives.

They are inlined into stores, so each is as short as an error of a few float32 roundings allows. NaN passes
on, and infinities give what PyTorch gives. Results below float32's smallest normal may come out as zero.

The coefficients, lowest power first, minimize the largest relative error on the range that is stated. They
come from Lawson's iteration (least squares, reweighted by the error) on 1000 Chebyshev points in float64,
with a rational function made linear by the previous round's denominator.
"""

import math
from collections.abc import Callable

from upfold.ir.expr.core import Expr, Scalar, Term, apply, at_least, at_most, equal, where_less

SELU_ALPHA = 1.6732632423543772
SELU_GAMMA = 1.0507009873554805

_SMALLEST_NORMAL = 2.0**-126
_LARGEST = (2 - 2.0**-23) * 2.0**127
_LARGEST_FLOAT16 = 65504.0
_LOWEST_EXP_ARGUMENT = -87.3365  # just above the logarithm of the smallest normal
# The high part is so short that its product with an exponent is exact, fused or not.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH

# exp(r) on [0, ln 2], with the first coefficient held at 1; error 9e-8.
_EXP = (1.0, 1.00000596, 0.499870836, 0.167554905, 0.0390626443, 0.0116693684)
# (2 atanh(s) - 2 s) / s^3 in s^2, for s up to 1/3; error 5e-9 in the whole.
_ATANH_TAIL = (0.666664131, 0.40021699, 0.279991413, 0.28024458)
# erf(x) / x in x^2, for x up to 3.85; error 2e-8.
_ERF_NUMERATOR = (1.12837915, 0.187899883, 0.0524799876, 0.00367402132, 0.00028567638, 2.10825827e-06)
_ERF_DENOMINATOR = (1.0, 0.49985481, 0.113129856, 0.0147850758, 0.00114552201, 3.87317745e-05)
# tanh(x) / x in x^2, for x up to 8.4; error 2e-8.
_TANH_NUMERATOR = (1.0, 0.13419578, 0.00354161531, 2.13797395e-05, 1.44578059e-08)
_TANH_DENOMINATOR = (1.0, 0.467529018, 0.0260514316, 0.000336142381, 8.21994175e-07)


def absolute(x: Expr) -> Expr:
    return apply("abs", x) if x.is_float else where_less(x, 0, -x, x)


def sqrt(x: Expr) -> Expr:
    return apply("sqrt", x)


POWERS: dict[float, Callable[[Expr], Expr]] = {
    -1: lambda x: 1.0 / x,
    -0.5: lambda x: 1.0 / sqrt(x),
    0.5: sqrt,
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (square := x * x) * square,
}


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
    unit = apply("pow2", apply("exponent", clamp(absolute(x), 2.0**-14, 2.0**15)) - 10.0)
    nearest = apply("round", x / unit) * unit
    return where_less(_LARGEST_FLOAT16, absolute(nearest), x * math.inf, nearest)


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


def hard_sigmoid(x: Expr, slope: float = 1 / 6, offset: float = 0.5) -> Expr:
    return clamp(x * slope + offset, 0.0, 1.0)


def hard_swish(x: Expr) -> Expr:
    return x * hard_sigmoid(x)


def softsign(x: Expr) -> Expr:
    return x / (absolute(x) + 1.0)


def exp(x: Expr) -> Expr:
    return where_less(x, _LOWEST_EXP_ARGUMENT, 0.0, _exp_never_zero(x))


def log(x: Expr) -> Expr:
    normal = clamp(x, _SMALLEST_NORMAL, _LARGEST)
    exponent = apply("exponent", normal)
    mantissa = normal / apply("pow2", exponent)
    # Centring the mantissa on 1 keeps the error relative on both sides of x = 1.
    carry = where_less(mantissa, math.sqrt(2), 0.0, 1.0)
    centre = carry + 1.0
    result = (exponent + carry) * math.log(2) + _twice_atanh((mantissa - centre) / (mantissa + centre))
    not_positive = where_less(x, 0.0, math.nan, -math.inf)
    return where_less(x, _SMALLEST_NORMAL, not_positive, where_less(x, math.inf, result, x))


def sigmoid(x: Expr) -> Expr:
    return 1.0 / (_exp_never_zero(-x) + 1.0)


def silu(x: Expr, sharpness: float = 1.0) -> Expr:
    """x * sigmoid(sharpness * x)."""
    return x / (_exp_never_zero(x * -sharpness) + 1.0)


def tanh(x: Expr) -> Expr:
    return _saturating_odd_rational(x, _TANH_NUMERATOR, _TANH_DENOMINATOR, 8.4)


def erf(x: Expr) -> Expr:
    return _saturating_odd_rational(x, _ERF_NUMERATOR, _ERF_DENOMINATOR, 3.85)


def gelu(x: Expr) -> Expr:
    return x * (erf(x * math.sqrt(0.5)) * 0.5 + 0.5)


def gelu_tanh(x: Expr) -> Expr:
    # (1 + tanh(u)) / 2 is sigmoid(2 u).
    factor = -2 * math.sqrt(2 / math.pi)
    return x / (_exp_never_zero(x * (x * x * (0.044715 * factor) + factor)) + 1.0)


def elu(x: Expr, alpha: float = 1.0) -> Expr:
    return where_less(x, 0.0, _expm1_of_negative(x) * alpha, x)


def selu(x: Expr, alpha: float = SELU_ALPHA, gamma: float = SELU_GAMMA) -> Expr:
    return elu(x, alpha) * gamma


def celu(x: Expr, alpha: float = 1.0) -> Expr:
    """For a positive `alpha`."""
    return where_less(x, 0.0, _expm1_of_negative(x / alpha) * alpha, x)


def softplus(x: Expr) -> Expr:
    # log(1 + e) is 2 atanh(e / (2 + e)), which loses nothing when e is tiny.
    small = exp(-absolute(x))
    return relu(x) + _twice_atanh(small / (small + 2.0))


def mish(x: Expr) -> Expr:
    # tanh(log(1 + e)) is n / (n + 2) with n = e (e + 2), and has reached 1 long before n overflows.
    power = exp(at_most(x, 20.0))
    n = power * (power + 2.0)
    return x * (n / (n + 2.0))


def _unless_nan(x: Expr, otherwise: Expr) -> Expr:
    """`x` where it is NaN."""
    if not x.is_float or (isinstance(x, Scalar) and not math.isnan(x.value)):
        return otherwise
    return where_less(at_most(x, 0.0), 1.0, otherwise, x)


def _polynomial(x: Expr, coefficients: tuple[float, ...]) -> Expr:
    result: Expr = Scalar(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def _exp_never_zero(x: Expr) -> Expr:
    """exp(x), but no less than the smallest normal: enough where 1 is added to it."""
    x = at_least(x, _LOWEST_EXP_ARGUMENT)
    # Past the largest exponent the remainder grows instead, and the product overflows as it should.
    exponent = at_most(floor(x * math.log2(math.e)), 127.0)
    remainder = exponent * -_LN2_LOW + (exponent * -_LN2_HIGH + x)
    return _polynomial(remainder, _EXP) * apply("pow2", exponent)


def _expm1_of_negative(x: Expr) -> Expr:
    half = tanh(x * 0.5)
    return (half + half) / (1.0 - half)


def _twice_atanh(s: Expr) -> Expr:
    return s * _polynomial(s * s, (2.0, *_ATANH_TAIL))


def _saturating_odd_rational(
    x: Expr, numerator: tuple[float, ...], denominator: tuple[float, ...], limit: float
) -> Expr:
    """Past `limit` the ratio stops changing, so the result grows into the clamp and is exactly 1 or -1."""
    square = at_most(x * x, limit * limit)
    return clamp(x * _polynomial(square, numerator) / _polynomial(square, denominator), -1.0, 1.0)
