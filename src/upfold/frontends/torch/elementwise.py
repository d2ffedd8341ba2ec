"""Converters for arithmetic and activations. Their parameters have PyTorch's names and order."""

from collections.abc import Callable
from typing import Any

from torch.fx import Node

from upfold.support.errors import Unsupported
from upfold.frontends.torch.builder import Builder
from upfold.frontends.torch.traced import example
from upfold.ir.expr import functions
from upfold.ir.expr.core import Expr, where_less


def unary(
    function: Callable[[Expr], Expr], builder: Builder, node: Node, input: Node, inplace: bool = False
) -> str:
    return builder.elementwise(function, builder.tensor(input))


def binary(
    function: Callable[[Expr, Expr], Expr], builder: Builder, node: Node, input: Any, other: Any
) -> str:
    return builder.elementwise(function, input, other)


def add_or_subtract(
    function: Callable[[Expr, Expr], Expr],
    builder: Builder,
    node: Node,
    input: Any,
    other: Any,
    *,
    alpha: Any = 1,
) -> str:
    factor = builder.number(alpha)
    return builder.elementwise(lambda a, b: function(a, b if factor == 1 else b * factor), input, other)


def power(builder: Builder, node: Node, input: Any, exponent: Any) -> str:
    if isinstance(exponent, Node) or exponent not in functions.POWERS:
        raise Unsupported(f"an exponent other than one of {list(functions.POWERS)}")
    return unary(functions.POWERS[exponent], builder, node, input)


def clamp(builder: Builder, node: Node, input: Node, min: Any = None, max: Any = None) -> str:
    low, high = (None if bound is None else builder.number(bound) for bound in (min, max))
    if low != low or high != high:
        raise Unsupported("a bound that is NaN")
    return unary(lambda x: functions.clamp(x, low, high), builder, node, input)


def clamp_max(builder: Builder, node: Node, input: Node, max: Any) -> str:
    return clamp(builder, node, input, max=max)


def hardtanh(
    builder: Builder, node: Node, input: Node, min_val: Any = -1, max_val: Any = 1, inplace: bool = False
) -> str:
    return clamp(builder, node, input, min_val, max_val)


def leaky_relu(
    builder: Builder, node: Node, input: Node, negative_slope: Any = 0.01, inplace: bool = False
) -> str:
    slope = builder.number(negative_slope)
    return unary(lambda x: functions.leaky_relu(x, slope), builder, node, input)


def prelu(builder: Builder, node: Node, input: Node, weight: Node) -> str:
    x = builder.tensor(input)
    slopes = builder.constant(weight).reshape(-1, *[1] * (example(input).ndim - 2))
    return builder.elementwise(functions.leaky_relu, x, slopes)


def elu(builder: Builder, node: Node, input: Node, alpha: Any = 1.0, inplace: bool = False) -> str:
    scale = builder.number(alpha)
    return unary(lambda x: functions.elu(x, scale), builder, node, input)


def gelu(builder: Builder, node: Node, input: Node, approximate: str = "none") -> str:
    return unary(functions.gelu if approximate == "none" else functions.gelu_tanh, builder, node, input)


def softplus(builder: Builder, node: Node, input: Node, beta: Any = 1.0, threshold: Any = 20.0) -> str:
    sharpness, limit = builder.number(beta), builder.number(threshold)

    def function(x: Expr) -> Expr:
        scaled = x * sharpness
        return where_less(limit, scaled, x, functions.softplus(scaled) / sharpness)

    return unary(function, builder, node, input)
