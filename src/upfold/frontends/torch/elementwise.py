"""Converters for arithmetic, comparisons and activations. Their parameters have PyTorch's names and order."""

import math
import operator
from collections.abc import Callable

from upfold.frontends.torch.arguments import Compared, Promoted, Term
from upfold.ir.builder import Builder
from upfold.ir.expr import arithmetic, functions
from upfold.ir.expr import power as powers
from upfold.ir.expr.core import Expr, where, where_less
from upfold.ir.values import Value
from upfold.support.errors import Unsupported
from upfold.support.types import DType

_ROOTS: dict[Term, Callable[[Expr], Expr]] = {0.5: functions.sqrt, -0.5: lambda x: 1.0 / functions.sqrt(x)}
_SHORT = 1 << 16  # a multiple of its reciprocal, times an exponent, is exact in float32


def unary(function: Callable[[Expr], Expr], b: Builder, input: Promoted, inplace: bool = False) -> Value:
    return b.map(function, input, dtype=input.dtype)


def binary(
    function: Callable[..., Expr],
    b: Builder,
    input: Promoted,
    other: Term,
    *,
    alpha: Term | None = None,
) -> Value:
    if alpha is None or alpha == 1:
        return b.map(function, input, other, dtype=input.dtype)
    return b.map(lambda x, y, alpha: function(x, y * alpha), input, other, alpha, dtype=input.dtype)


def compare(
    function: Callable[..., Expr], b: Builder, input: Compared, other: Compared, *, result_type: DType
) -> Value:
    """In place, the result has the input's type."""
    return b.cast(b.map(function, input, other, dtype="bool"), result_type)


def logical(
    function: Callable[..., Expr], b: Builder, input: Value, other: Value, *, result_type: DType
) -> Value:
    return compare(function, b, b.cast(input, "bool"), b.cast(other, "bool"), result_type=result_type)


def logical_not(b: Builder, input: Value, *, result_type: DType) -> Value:
    return b.cast(unary(operator.invert, b, b.cast(input, "bool")), result_type)


def test(function: Callable[[Expr], Expr], b: Builder, input: Value) -> Value:
    return b.map(function, b.cast(input, "float32"), dtype="bool")


def divide(b: Builder, input: Promoted, other: Term, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return b.map(operator.truediv, input, other)
    function = arithmetic.floor_divide if rounding_mode == "floor" else _truncated_quotient
    return rounded_division(function, b, input, other)


def _truncated_quotient(x: Expr, y: Expr) -> Expr:
    return truncate(x / y) if x.is_float else arithmetic.quotient(x, y)


def truncate(x: Expr) -> Expr:
    return where_less(x, 0.0, functions.ceil(x), functions.floor(x))


def rounded_division(function: Callable[..., Expr], b: Builder, input: Promoted, other: Term) -> Value:
    if input.is_integer and (not other.is_known if isinstance(other, Value) else other == 0):
        raise Unsupported("an integer divisor that may be zero, which is an error in PyTorch")
    return b.map(function, input, other, dtype=input.dtype)


def power(b: Builder, input: Promoted, exponent: Term) -> Value:
    if exponent in _ROOTS:  # which differ from powers at -0 and minus infinity
        return b.map(_ROOTS[exponent], input)
    return b.map(powers.power, input, exponent, dtype=input.dtype)


def logarithm(base: int, x: Expr) -> Expr:
    """Exact at the powers of the base, because its floor often picks a level or counts digits."""
    exponent, log_of_rest = functions.split_logarithm(x)
    step = math.log(2, base)
    high = round(step * _SHORT) / _SHORT
    result = exponent * high + (exponent * (step - high) + log_of_rest * (1 / math.log(base)))
    natural = functions.log(x)
    return where_less(functions.absolute(natural), math.inf, result, natural)


def hypot(x: Expr, y: Expr) -> Expr:
    """Scaled so that the squares stay in range."""
    size = functions.maximum(functions.absolute(x), functions.absolute(y))
    scale = where_less(size, 2.0**-40, 2.0**80, where_less(size, 2.0**40, 1.0, 2.0**-80))
    u, v = x * scale, y * scale
    return where(functions.is_inf(x) | functions.is_inf(y), math.inf, functions.sqrt(u * u + v * v) / scale)


def choose(b: Builder, condition: Value, input: Term, other: Term, *, result_type: DType) -> Value:
    return b.map(where, condition, input, other, dtype=result_type)


def masked_fill(b: Builder, input: Promoted, mask: Value, value: Term) -> Value:
    return b.map(where, mask, value, input, dtype=input.dtype)


def clamp(b: Builder, input: Promoted, min: Term | None = None, max: Term | None = None) -> Value:
    if not any(isinstance(bound, Value) or bound != bound for bound in (min, max)):
        return b.map(lambda x: functions.clamp(x, min, max), input)  # type: ignore[arg-type]
    for function, bound in ((functions.maximum, min), (functions.minimum, max)):
        input = input if bound is None else b.map(function, input, bound)
    return input


def clamp_max(b: Builder, input: Promoted, max: Term) -> Value:
    return clamp(b, input, max=max)


def hardtanh(
    b: Builder, input: Value, min_val: float = -1, max_val: float = 1, inplace: bool = False
) -> Value:
    return clamp(b, input, min_val, max_val)


def leaky_relu(b: Builder, input: Value, negative_slope: float = 0.01, inplace: bool = False) -> Value:
    return b.map(lambda x: functions.leaky_relu(x, negative_slope), input)


def prelu(b: Builder, input: Value, weight: Value) -> Value:
    return b.map(functions.leaky_relu, input, per_channel(b, weight, input))


def elu(b: Builder, input: Value, alpha: float = 1.0, inplace: bool = False) -> Value:
    return b.map(lambda x: functions.elu(x, alpha), input)


def gelu(b: Builder, input: Value, approximate: str = "none") -> Value:
    return b.map(functions.gelu if approximate == "none" else functions.gelu_tanh, input)


def softplus(b: Builder, input: Value, beta: float = 1.0, threshold: float = 20.0) -> Value:
    return b.map(lambda x: where_less(threshold, y := x * beta, x, functions.softplus(y) / beta), input)


def per_channel(b: Builder, values: Value, x: Value) -> Value:
    return b.reshape(values, (*values.shape, *[1] * (x.rank - 2))) if x.rank > 1 else b.reshape(values, ())
