"""Converters for arithmetic and activations."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from upfold.frontends.onnx.call import FLOATS, Call
from upfold.frontends.onnx.file import TENSOR_TYPES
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
