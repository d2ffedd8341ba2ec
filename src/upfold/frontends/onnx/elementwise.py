"""Converters for arithmetic and activations."""

import operator
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from upfold.frontends.onnx import constants
from upfold.frontends.onnx.call import FLOATS, Call
from upfold.frontends.onnx.file import TENSOR_TYPES
from upfold.frontends.onnx.table import Operator
from upfold.ir.builder import Builder
from upfold.ir.expr import functions
from upfold.ir.expr.core import Expr, Operand, where_less
from upfold.ir.ops.map import Map
from upfold.ir.values import Value
from upfold.support.errors import Unsupported


def unary(function: Callable[..., Expr], defaults: dict[str, float], b: Builder, node: Call) -> Value:
    """`function` takes the input, then the attributes named in `defaults`."""
    parameters = [node.number(name, default) for name, default in defaults.items()]
    return b.map(lambda x: function(x, *parameters), node.real())


def pairwise(function: Callable[[Expr, Expr], Expr], b: Builder, node: Call, count: int = 0) -> Value:
    """Combines `count` inputs or all, two at a time, and leaves it to fusion how many one step reads."""
    values = list(map(node.real, range(count or len(node.inputs))))
    node.alike(count)
    return reduce(partial(b.map, function), values)


def mean(b: Builder, node: Call) -> Value:
    return b.map(lambda x: x / len(node.inputs), pairwise(Expr.__add__, b, node))


def power(b: Builder, node: Call) -> Value:
    exponent = node.constant(1, "an exponent")
    if exponent.size != 1 or exponent.item() not in functions.POWERS or exponent.ndim > node.value().rank:
        raise Unsupported(f"an exponent other than one of {list(functions.POWERS)}")
    function = functions.POWERS[exponent.item()]
    return b.map((lambda x: function(_radicand(x))) if exponent.item() % 1 else function, node.real())


def _radicand(x: Expr) -> Expr:
    """Unlike a square root, C's `pow` takes -0 for 0, and -inf for inf."""
    negative = where_less(x, float(np.finfo(np.float32).min), np.inf, x)
    return where_less(x, 0.0, negative, functions.absolute(x))


def gelu(b: Builder, node: Call) -> Value:
    exact = node.choice("approximate", "none", ("none", "tanh")) == "none"
    return b.map(functions.gelu if exact else functions.gelu_tanh, node.real())


def celu(b: Builder, node: Call) -> Value:
    if not node.number("alpha", 1.0) > 0:
        raise Unsupported("an alpha that is not positive")
    return unary(functions.celu, {"alpha": 1.0}, b, node)


def clip(b: Builder, node: Call) -> Value:
    """A bound that is left out is the type's largest finite value, so that infinities are clipped."""
    x = node.real()

    def bound(index: int, name: str, sign: int) -> Value | float:
        if not node.has_input(index):
            return node.number(name, sign * float(np.finfo(x.dtype).max))
        if (given := node.real(index)).rank > x.rank or any(size != 1 for size in given.shape):
            raise Unsupported("a bound that is not a scalar")
        return given

    return b.map(functions.clamp, x, bound(1, "min", -1), bound(2, "max", 1))


def cast(b: Builder, node: Call) -> Value:
    to = node.value(1).dtype if node.op_type == "CastLike" else TENSOR_TYPES.get(node.integer("to"))
    if to is None or (to not in FLOATS and to != node.value().dtype):
        raise Unsupported("a type other than float32 and float16")
    if to == (x := node.value()).dtype:
        return x
    if x.is_known:
        return b.compute("cast", x, dtype=to)
    before = b.producer(x)
    if x.dtype == "float16" and before and isinstance(before.op, Map) and isinstance(before.op.expr, Operand):
        return b.map(functions.nearest_float16, x, dtype=to)  # there and back: the rounding is the purpose
    return b.map(lambda x: x, x, dtype=to)


def _unary(function: Callable[..., Expr] | None, exact: str = "", **defaults: float) -> Operator:
    """`exact` is NumPy's name for it."""
    convert = partial(unary, function, defaults) if function else None
    return Operator(convert, tuple(defaults), 1, partial(constants.exact, exact, count=1) if exact else None)


def _pairwise(function: Callable[..., Expr] | None, exact: str = "", count: int = 2) -> Operator:
    """Of `count` inputs, or with 0 of any number."""
    convert = partial(pairwise, function, count=count) if function else None
    return Operator(
        convert, (), count or None, partial(constants.exact, exact, count=count) if exact else None
    )


def _comparison(exact: str) -> Operator:
    return Operator(None, (), 2, partial(constants.exact, exact, count=2, dtype="bool"))


_CAST = ("saturate", "round_mode")

OPERATORS = {
    "And": _comparison("logical_and"),
    "Equal": _comparison("equal"),
    "Greater": _comparison("greater"),
    "Less": _comparison("less"),
    "Mod": Operator(None, ("fmod",), 2, constants.modulo),
    "Not": _unary(None, "logical_not"),
    "Or": _comparison("logical_or"),
    "Round": _unary(None, "rint"),
    "Where": Operator(None, (), 3, constants.where),
    "Cast": Operator(cast, ("to", *_CAST), 1, constants.cast),
    "CastLike": Operator(cast, _CAST, 2, constants.cast),
    "Add": _pairwise(operator.add, "add"),
    "Sub": _pairwise(operator.sub, "subtract"),
    "Mul": _pairwise(operator.mul, "multiply"),
    "Div": _pairwise(operator.truediv, "divide"),
    "PRelu": _pairwise(functions.leaky_relu),
    "Sum": _pairwise(operator.add, count=0),
    "Max": _pairwise(functions.maximum, "maximum", count=0),
    "Min": _pairwise(functions.minimum, "minimum", count=0),
    "Mean": Operator(mean, (), None),
    "Pow": Operator(power, (), 2, constants.power),
    "Celu": Operator(celu, ("alpha",)),
    "Clip": Operator(clip, ("min", "max"), 3, constants.clip),
    "Gelu": Operator(gelu, ("approximate",)),
    "Abs": _unary(functions.absolute, "absolute"),
    "Ceil": _unary(functions.ceil, "ceil"),
    "Elu": _unary(functions.elu, alpha=1.0),
    "Erf": _unary(functions.erf),
    "Exp": _unary(functions.exp),
    "Floor": _unary(functions.floor, "floor"),
    "HardSigmoid": _unary(functions.hard_sigmoid, alpha=0.2, beta=0.5),
    "HardSwish": _unary(functions.hard_swish),
    "LeakyRelu": _unary(functions.leaky_relu, alpha=0.01),
    "Log": _unary(functions.log),
    "Mish": _unary(functions.mish),
    "Neg": _unary(operator.neg, "negative"),
    "Reciprocal": _unary(lambda x: 1.0 / x, "reciprocal"),
    "Relu": _unary(functions.relu),
    "Selu": _unary(functions.selu, alpha=functions.SELU_ALPHA, gamma=functions.SELU_GAMMA),
    "Sigmoid": _unary(functions.sigmoid),
    "Sign": _unary(functions.sign),
    "Softplus": _unary(functions.softplus),
    "Softsign": _unary(functions.softsign),
    "Sqrt": _unary(functions.sqrt, "sqrt"),
    "Swish": _unary(functions.silu, alpha=1.0),
    "Tanh": _unary(functions.tanh),
    "ThresholdedRelu": _unary(functions.thresholded_relu, alpha=1.0),
}
