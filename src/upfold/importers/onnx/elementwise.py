"""Converters for arithmetic, activations and batch normalization."""

import math
from collections.abc import Callable

import numpy as np

from upfold.errors import Error
from upfold.expr import functions
from upfold.expr.core import Expr
from upfold.importers.onnx.builder import Builder
from upfold.importers.onnx.source_node import SourceNode
from upfold.importers.refusals import Unsupported


def unary(
    function: Callable[..., Expr], defaults: dict[str, float], builder: Builder, node: SourceNode
) -> None:
    """`function` takes the input, then the attributes named in `defaults`."""
    parameters = [node.number(name, default) for name, default in defaults.items()]
    builder.emit_elementwise(node, [node.input(0)], lambda x: function(x, *parameters))


def binary(function: Callable[[Expr, Expr], Expr], builder: Builder, node: SourceNode) -> None:
    builder.emit_elementwise(node, [node.input(0), node.input(1)], function)


def variadic(function: Callable[[Expr, Expr], Expr], builder: Builder, node: SourceNode) -> None:
    builder.alias(node.output, _pairwise(function, builder, node))


def mean(builder: Builder, node: SourceNode) -> None:
    builder.emit_elementwise(node, [_pairwise(Expr.__add__, builder, node)], lambda x: x / len(node.inputs))


def power(builder: Builder, node: SourceNode) -> None:
    exponent = builder.constant(node, 1, "an exponent")
    if (
        exponent.size != 1
        or exponent.item() not in functions.POWERS
        or exponent.ndim > builder.rank(node.input(0))
    ):
        raise Unsupported(f"an exponent other than one of {list(functions.POWERS)}")
    unary(functions.POWERS[exponent.item()], {}, builder, node)


def gelu(builder: Builder, node: SourceNode) -> None:
    exact = node.choice("approximate", "none", ("none", "tanh")) == "none"
    unary(functions.gelu if exact else functions.gelu_tanh, {}, builder, node)


def celu(builder: Builder, node: SourceNode) -> None:
    if not node.number("alpha", 1.0) > 0:
        raise Unsupported("an alpha that is not positive")
    unary(functions.celu, {"alpha": 1.0}, builder, node)


def clip(builder: Builder, node: SourceNode) -> None:
    if builder.opset < 11:
        unary(functions.clamp, {"min": -math.inf, "max": math.inf}, builder, node)
        return
    given = [index for index in (1, 2) if node.has_input(index)]

    def clamped(x: Expr, *values: Expr) -> Expr:
        bounds = dict(zip(given, values, strict=True))
        return functions.clamp(x, bounds.get(1), bounds.get(2))

    builder.emit_elementwise(node, [node.input(index) for index in (0, *given)], clamped)


def batch_normalization(builder: Builder, node: SourceNode) -> None:
    node.require("training_mode", 0)
    node.require("spatial", 1)
    parameters = [builder.constant(node, index, "parameters") for index in range(1, 5)]
    if any(p.ndim != 1 or p.shape != parameters[0].shape or p.dtype.kind != "f" for p in parameters):
        raise Error(f"its parameters must be equally long float vectors, got {[p.shape for p in parameters]}")
    gain, offset, average, variance = (parameter.astype(np.float64) for parameter in parameters)
    x = node.input(0)
    shape = (-1, *[1] * (builder.rank(x) - 2))
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + node.number("epsilon", 1e-5))
        terms = [term.astype(np.float32).reshape(shape) for term in (scale, offset - average * scale)]
    names = [builder.new_constant(node.output, term) for term in terms]
    builder.emit_elementwise(node, [x, *names], lambda x, scale, shift: x * scale + shift)


def _pairwise(function: Callable[[Expr, Expr], Expr], builder: Builder, node: SourceNode) -> str:
    """Combines all inputs, two at a time, and leaves it to fusion how many one step reads."""
    result, *others = node.all_inputs()
    for other in others:
        pair, result = [result, other], builder.fresh(node.output)
        builder.emit_elementwise(node, pair, function, result)
    return result
