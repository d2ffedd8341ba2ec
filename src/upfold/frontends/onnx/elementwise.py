"""Converters for arithmetic, logic and activations."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from upfold.frontends.onnx.call import Call
from upfold.frontends.onnx.table import Operator
from upfold.frontends.refusals import Malformed
from upfold.ir.builder import Builder
from upfold.ir.expr import arithmetic, functions, trigonometry
from upfold.ir.expr.casts import cast, largest
from upfold.ir.expr.core import Expr, equal, where
from upfold.ir.expr.power import power
from upfold.ir.values import Value, constant
from upfold.support.errors import Unsupported
from upfold.support.types import DType

Function = Callable[..., Expr]
# The types that an operator takes, by a word in their names.
Kinds = tuple[str, ...]
_FLOATS, _INTEGERS, _CONDITIONS = ("float",), ("int",), ("bool",)
_NUMBERS, _ANY = _FLOATS + _INTEGERS, _FLOATS + _INTEGERS + _CONDITIONS


def applied(b: Builder, function: Function, exact: str, *values: Value, dtype: DType | None = None) -> Value:
    """`exact` is NumPy's name for the function, if it has one. With that, arithmetic on sizes gives sizes."""
    if exact and all(x.is_known for x in values):
        return b.compute(exact, *values, dtype=dtype)
    return b.map(function, *values, dtype=dtype)


def operands(node: Call, kinds: Kinds, count: int = 1) -> list[Value]:
    """`count` inputs of one type, or with 0 all."""
    values = node.alike(count)
    if not any(kind in values[0].dtype for kind in kinds):
        raise Unsupported(f"type {values[0].dtype}")
    return values


def unary(
    function: Function, exact: str, kinds: Kinds, defaults: dict[str, float], b: Builder, node: Call
) -> Value:
    """`function` takes the input, then the attributes named in `defaults`."""
    parameters = [node.number(name, default) for name, default in defaults.items()]
    return applied(b, lambda x: function(x, *parameters), exact, *operands(node, kinds))


def pairwise(
    function: Function,
    exact: str,
    kinds: Kinds,
    b: Builder,
    node: Call,
    count: int = 2,
    dtype: DType | None = None,
) -> Value:
    """Combines the inputs two at a time, and leaves it to fusion how many one step reads."""
    return reduce(partial(applied, b, function, exact, dtype=dtype), operands(node, kinds, count))


def mean(b: Builder, node: Call) -> Value:
    return b.map(lambda x: x / len(node.inputs), pairwise(operator.add, "", _FLOATS, b, node, count=0))


def modulo(b: Builder, node: Call) -> Value:
    function, exact = (arithmetic.fmod, "fmod") if node.flag("fmod") else (arithmetic.mod, "mod")
    return pairwise(function, exact, _NUMBERS, b, node)


def shift(b: Builder, node: Call) -> Value:
    if "direction" not in node.attributes:
        raise Malformed("it needs a direction")
    left = node.choice("direction", "LEFT", ("LEFT", "RIGHT")) == "LEFT"
    function, exact = (
        (arithmetic.shift_left, "left_shift") if left else (arithmetic.shift_right, "right_shift")
    )
    return pairwise(function, exact, _INTEGERS, b, node)


def raise_to(b: Builder, node: Call) -> Value:
    (x,) = operands(node, _NUMBERS)
    return applied(b, power, "power", x, node.value(1), dtype=x.dtype)


def choose(b: Builder, node: Call) -> Value:
    condition, then, otherwise = map(node.value, range(3))
    if condition.dtype != "bool" or then.dtype != otherwise.dtype:
        raise Malformed("it needs a condition of type bool, and two inputs of one type")
    return applied(b, where, "where", condition, then, otherwise, dtype=then.dtype)


def is_inf(b: Builder, node: Call) -> Value:
    positive, negative = node.flag("detect_positive", True), node.flag("detect_negative", True)
    wanted = math.inf if positive else -math.inf if negative else math.nan
    return b.map(
        functions.is_inf if positive and negative else lambda x: equal(x, wanted), *operands(node, _FLOATS)
    )


def shrink(b: Builder, node: Call) -> Value:
    threshold, bias = node.number("lambd", 0.5), node.number("bias", 0.0)
    (x,) = operands(node, _NUMBERS)
    return b.map(lambda element: cast(functions.shrink(element, threshold, bias), x.dtype), x)


def gelu(b: Builder, node: Call) -> Value:
    exact = node.choice("approximate", "none", ("none", "tanh")) == "none"
    return b.map(functions.gelu if exact else functions.gelu_tanh, *operands(node, _FLOATS))


def celu(b: Builder, node: Call) -> Value:
    if not node.number("alpha", 1.0) > 0:
        raise Unsupported("an alpha that is not positive")
    return unary(functions.celu, "", _FLOATS, {"alpha": 1.0}, b, node)


def clip(b: Builder, node: Call) -> Value:
    """A bound that is left out is the type's largest finite value, so that infinities are clipped."""
    (x,) = operands(node, _NUMBERS)
    widest = "float32" if node.file.opset < 11 and x.dtype == "float64" else x.dtype  # attributes are float32

    def bound(index: int, name: str, sign: int) -> Value | None:
        if not node.has_input(index):
            return None if x.is_integer else constant(node.number(name, sign * largest(widest)), x.dtype)
        if (given := node.value(index)).dtype != x.dtype:
            raise Malformed(f"a bound of type {given.dtype} does not fit {x.dtype}")
        if given.rank > x.rank or any(size != 1 for size in given.shape):
            raise Unsupported("a bound that is not a scalar")
        return given

    with np.errstate(over="ignore"):
        low, high = bound(1, "min", -1), bound(2, "max", 1)
    if low and high and not x.is_known:
        return b.map(functions.clamp, x, low, high)
    x = applied(b, functions.maximum, "maximum", x, low) if low else x
    return applied(b, functions.minimum, "minimum", x, high) if high else x


def _unary(function: Function, exact: str = "", kinds: Kinds = _FLOATS, **defaults: float) -> Operator:
    return Operator(partial(unary, function, exact, kinds, defaults), tuple(defaults))


def _pairwise(function: Function, exact: str = "", kinds: Kinds = _NUMBERS, count: int = 2) -> Operator:
    return Operator(partial(pairwise, function, exact, kinds, count=count), (), count or None)


def _comparison(function: Function, exact: str, kinds: Kinds = _NUMBERS) -> Operator:
    return Operator(partial(pairwise, function, exact, kinds, dtype="bool"), (), 2)


OPERATORS = {
    "Add": _pairwise(operator.add, "add"),
    "Sub": _pairwise(operator.sub, "subtract"),
    "Mul": _pairwise(operator.mul, "multiply"),
    "Div": _pairwise(arithmetic.quotient, "divide"),
    "Mod": Operator(modulo, ("fmod",), 2),
    "Pow": Operator(raise_to, (), 2),
    "PRelu": _pairwise(functions.leaky_relu),
    "Sum": _pairwise(operator.add, "add", count=0),
    "Max": _pairwise(functions.maximum, "maximum", count=0),
    "Min": _pairwise(functions.minimum, "minimum", count=0),
    "Mean": Operator(mean, (), None),
    "Equal": _comparison(equal, "equal", _ANY),
    "Greater": _comparison(operator.gt, "greater"),
    "GreaterOrEqual": _comparison(operator.ge, "greater_equal"),
    "Less": _comparison(operator.lt, "less"),
    "LessOrEqual": _comparison(operator.le, "less_equal"),
    "IsInf": Operator(is_inf, ("detect_negative", "detect_positive")),
    "IsNaN": _unary(functions.is_nan),
    "And": _pairwise(operator.and_, "logical_and", _CONDITIONS),
    "Or": _pairwise(operator.or_, "logical_or", _CONDITIONS),
    "Xor": _pairwise(operator.xor, "logical_xor", _CONDITIONS),
    "Not": _unary(operator.invert, "logical_not", _CONDITIONS),
    "Where": Operator(choose, (), 3),
    "BitShift": Operator(shift, ("direction",), 2),
    "BitwiseAnd": _pairwise(operator.and_, "bitwise_and", _INTEGERS),
    "BitwiseOr": _pairwise(operator.or_, "bitwise_or", _INTEGERS),
    "BitwiseXor": _pairwise(operator.xor, "bitwise_xor", _INTEGERS),
    "BitwiseNot": _unary(operator.invert, "invert", _INTEGERS),
    "Celu": Operator(celu, ("alpha",)),
    "Clip": Operator(clip, ("min", "max"), 3),
    "Gelu": Operator(gelu, ("approximate",)),
    "Shrink": Operator(shrink, ("lambd", "bias")),
    "Abs": _unary(functions.absolute, "absolute", _NUMBERS),
    "Acos": _unary(trigonometry.acos),
    "Acosh": _unary(functions.acosh),
    "Asin": _unary(trigonometry.asin),
    "Asinh": _unary(functions.asinh),
    "Atan": _unary(trigonometry.atan),
    "Atanh": _unary(functions.atanh),
    "Ceil": _unary(functions.ceil, "ceil"),
    "Cos": _unary(trigonometry.cos, "cos"),
    "Cosh": _unary(functions.cosh),
    "Elu": _unary(functions.elu, alpha=1.0),
    "Erf": _unary(functions.erf),
    "Exp": _unary(functions.exp, "exp"),
    "Expm1": _unary(functions.expm1),
    "Floor": _unary(functions.floor, "floor"),
    "HardSigmoid": _unary(functions.hard_sigmoid, alpha=0.2, beta=0.5),
    "HardSwish": _unary(functions.hard_swish),
    "LeakyRelu": _unary(functions.leaky_relu, alpha=0.01),
    "Log": _unary(functions.log, "log"),
    "Log1p": _unary(functions.log1p),
    "Mish": _unary(functions.mish),
    "Neg": _unary(operator.neg, "negative", _NUMBERS),
    "Reciprocal": _unary(lambda x: 1.0 / x, "reciprocal"),
    "Relu": _unary(functions.relu, "", _NUMBERS),
    "Round": _unary(functions.nearest, "rint"),
    "Selu": _unary(functions.selu, alpha=functions.SELU_ALPHA, gamma=functions.SELU_GAMMA),
    "Sigmoid": _unary(functions.sigmoid),
    "Sign": _unary(functions.sign, "sign", _NUMBERS),
    "Sin": _unary(trigonometry.sin, "sin"),
    "Sinh": _unary(functions.sinh),
    "Softplus": _unary(functions.softplus),
    "Softsign": _unary(functions.softsign),
    "Sqrt": _unary(functions.sqrt, "sqrt"),
    "Swish": _unary(functions.silu, alpha=1.0),
    "Tan": _unary(trigonometry.tan),
    "Tanh": _unary(functions.tanh),
    "ThresholdedRelu": _unary(functions.thresholded_relu, alpha=1.0),
}
