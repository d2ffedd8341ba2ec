"""Converters for arithmetic, activations and batch normalization."""

from collections.abc import Callable

import numpy as np

from upfold.frontends.onnx.builder import FLOATS, Builder
from upfold.frontends.onnx.source_node import SourceNode
from upfold.support.errors import Unsupported
from upfold.ir.expr import functions
from upfold.ir.expr.core import Expr
from upfold.support.errors import Error


def unary(
    function: Callable[..., Expr], defaults: dict[str, float], builder: Builder, node: SourceNode
) -> None:
    """`function` takes the input, then the attributes named in `defaults`."""
    parameters = [node.number(name, default) for name, default in defaults.items()]
    builder.emit_elementwise(node, [node.input(0)], lambda x: function(x, *parameters))


def binary(function: Callable[[Expr, Expr], Expr], builder: Builder, node: SourceNode) -> None:
    inputs = [node.input(0), node.input(1)]
    builder.check_one_type(inputs)
    builder.emit_elementwise(node, inputs, function)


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
    """A bound that is left out is the type's largest finite value, so that infinities are clipped."""
    x, given = node.input(0), [index for index in (1, 2) if node.has_input(index)]
    if (dtype := builder.type_of(x)) not in FLOATS:
        raise Unsupported(f"type {dtype}")
    largest = float(np.finfo(dtype).max)
    low, high = node.number("min", -largest), node.number("max", largest)
    for bound in map(node.input, given):
        rank = builder.rank(bound)
        if rank > builder.rank(x) or any(builder.known_size(bound, axis) != 1 for axis in range(rank)):
            raise Unsupported("a bound that is not a scalar")

    def clamped(x: Expr, *values: Expr) -> Expr:
        bounds = dict(zip(given, values, strict=True))
        return functions.clamp(x, bounds.get(1, low), bounds.get(2, high))

    builder.emit_elementwise(node, [node.input(index) for index in (0, *given)], clamped)


def batch_normalization(builder: Builder, node: SourceNode) -> None:
    node.require("training_mode", 0)
    node.require("spatial", 1)
    if any(node.outputs[1:]):  # before opset 14 that asks for training, even if nothing reads them
        raise Unsupported("more than one output")
    parameters = [builder.constant(node, index, "parameters") for index in range(1, 5)]
    if any(p.ndim != 1 or p.shape != parameters[0].shape or p.dtype.kind != "f" for p in parameters):
        raise Error(f"its parameters must be equally long float vectors, got {[p.shape for p in parameters]}")
    gain, offset, average, variance = (parameter.astype(np.float64) for parameter in parameters)
    x = node.input(0)
    if builder.rank(x) < 2:
        raise Unsupported("fewer than 2 axes")
    builder.check_size(x, 1, len(gain), "channels of parameters")
    shape = (len(gain), *[1] * (builder.rank(x) - 2))
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + node.number("epsilon", 1e-5))
        terms = [term.astype(np.float32).reshape(shape) for term in (average, scale, offset)]
    names = [builder.new_constant(node.output, term) for term in terms]
    builder.emit_elementwise(node, [x, *names], functions.normalize)


def _pairwise(function: Callable[[Expr, Expr], Expr], builder: Builder, node: SourceNode) -> str:
    """Combines all inputs, two at a time, and leaves it to fusion how many one step reads."""
    result, *others = node.all_inputs()
    builder.check_one_type(node.inputs)
    for other in others:
        pair, result = [result, other], builder.fresh(node.output)
        builder.emit_elementwise(node, pair, function, result)
    return result
