"""Converters for arithmetic and activations. Their parameters have PyTorch's names and order."""

from collections.abc import Callable
from typing import Any

from upfold.frontends.torch.arguments import Term
from upfold.ir.builder import Builder
from upfold.ir.expr import functions
from upfold.ir.expr.core import Expr, where_less
from upfold.ir.values import Value, constant
from upfold.support.errors import Unsupported
from upfold.support.types import Array


def unary(function: Callable[[Expr], Expr], b: Builder, input: Value, inplace: bool = False) -> Value:
    return b.map(function, input)


def binary(function: Callable[..., Expr], b: Builder, input: Term, other: Term, *, alpha: float = 1) -> Value:
    return b.map(lambda x, y: function(x, y if alpha == 1 else y * alpha), input, other)


def power(b: Builder, input: Value, exponent: Any) -> Value:
    if exponent not in functions.POWERS:
        raise Unsupported(f"an exponent other than one of {list(functions.POWERS)}")
    return b.map(functions.POWERS[exponent], input)


def clamp(b: Builder, input: Value, min: float | None = None, max: float | None = None) -> Value:
    if min != min or max != max:
        raise Unsupported("a bound that is NaN")
    return b.map(lambda x: functions.clamp(x, min, max), input)


def clamp_max(b: Builder, input: Value, max: float) -> Value:
    return clamp(b, input, max=max)


def hardtanh(
    b: Builder, input: Value, min_val: float = -1, max_val: float = 1, inplace: bool = False
) -> Value:
    return clamp(b, input, min_val, max_val)


def leaky_relu(b: Builder, input: Value, negative_slope: float = 0.01, inplace: bool = False) -> Value:
    return b.map(lambda x: functions.leaky_relu(x, negative_slope), input)


def prelu(b: Builder, input: Value, weight: Array) -> Value:
    return b.map(functions.leaky_relu, input, per_channel(weight, input))


def elu(b: Builder, input: Value, alpha: float = 1.0, inplace: bool = False) -> Value:
    return b.map(lambda x: functions.elu(x, alpha), input)


def gelu(b: Builder, input: Value, approximate: str = "none") -> Value:
    return b.map(functions.gelu if approximate == "none" else functions.gelu_tanh, input)


def softplus(b: Builder, input: Value, beta: float = 1.0, threshold: float = 20.0) -> Value:
    return b.map(lambda x: where_less(threshold, y := x * beta, x, functions.softplus(y) / beta), input)


def per_channel(values: Array, x: Value) -> Value:
    return constant(values.reshape(-1, *[1] * (x.rank - 2)))
