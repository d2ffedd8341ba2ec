"""The PyTorch operators that upfold runs, and the converter of each."""

import operator
from collections.abc import Callable
from functools import cache, partial
from inspect import signature

from torch.fx import Node

from upfold.support.errors import Unsupported
from upfold.frontends.torch import elementwise, movement, normalization, resize, windowed
from upfold.frontends.torch.builder import Builder
from upfold.frontends.torch.traced import example, is_plain_float32, operator_name
from upfold.ir.expr import functions
from upfold.ir.expr.core import Expr
from upfold.support.errors import Error, OutOfMemory

_RANKS = (1, 2, 3)

CONVOLUTIONS = {f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in _RANKS}
DROPOUTS = {"dropout", "alpha_dropout", *(f"dropout{rank}d" for rank in _RANKS)}
# These return their input's own memory whenever they can.
RESHAPES = {"view", "view_as", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous", "detach"}
CASTS = {"to", "float", "type_as"}

_UNARY: dict[str, Callable[[Expr], Expr]] = {
    "abs": functions.absolute,
    "erf": functions.erf,
    "exp": functions.exp,
    "hardsigmoid": functions.hard_sigmoid,
    "hardswish": functions.hard_swish,
    "log": functions.log,
    "mish": functions.mish,
    "neg": operator.neg,
    "reciprocal": functions.POWERS[-1],
    "relu": functions.relu,
    "relu6": lambda x: functions.clamp(x, 0.0, 6.0),
    "rsqrt": functions.POWERS[-0.5],
    "selu": functions.selu,
    "sigmoid": functions.sigmoid,
    "silu": functions.silu,
    "sqrt": functions.sqrt,
    "square": functions.POWERS[2],
    "tanh": functions.tanh,
}
_BINARY: dict[str, Callable[[Expr, Expr], Expr]] = {
    "div": operator.truediv,
    "maximum": functions.maximum,
    "minimum": functions.minimum,
    "mul": operator.mul,
    "truediv": operator.truediv,
}

# A converter takes the builder, the node and the call's own arguments, and returns its result's name.
CONVERTERS: dict[str, Callable[..., str]] = {
    **{name: partial(elementwise.unary, function) for name, function in _UNARY.items()},
    **{name: partial(elementwise.binary, function) for name, function in _BINARY.items()},
    "add": partial(elementwise.add_or_subtract, operator.add),
    "sub": partial(elementwise.add_or_subtract, operator.sub),
    "pow": elementwise.power,
    **dict.fromkeys(("clamp", "clip", "clamp_min"), elementwise.clamp),
    "clamp_max": elementwise.clamp_max,
    "hardtanh": elementwise.hardtanh,
    "leaky_relu": elementwise.leaky_relu,
    "prelu": elementwise.prelu,
    "elu": elementwise.elu,
    "gelu": elementwise.gelu,
    "softplus": elementwise.softplus,
    "batch_norm": normalization.batch_norm,
    "instance_norm": normalization.instance_norm,
    "group_norm": normalization.group_norm,
    **{f"conv{rank}d": windowed.convolution for rank in _RANKS},
    **{f"conv_transpose{rank}d": windowed.transposed_convolution for rank in _RANKS},
    "linear": windowed.linear,
    **{f"max_pool{rank}d": partial(windowed.max_pool, rank) for rank in _RANKS},
    **{f"avg_pool{rank}d": partial(windowed.average_pool, rank) for rank in _RANKS},
    **{f"adaptive_max_pool{rank}d": partial(windowed.adaptive_pool, "max") for rank in _RANKS},
    **{f"adaptive_avg_pool{rank}d": partial(windowed.adaptive_pool, "mean") for rank in _RANKS},
    "mean": partial(windowed.reduction, "mean"),
    "amax": partial(windowed.reduction, "max"),
    "interpolate": resize.interpolate,
    **dict.fromkeys((*RESHAPES, *CASTS, "clone"), movement.same_values),
    **dict.fromkeys(DROPOUTS, movement.dropout),
    **dict.fromkeys(("cat", "concat", "concatenate"), movement.concatenate),
    "pad": movement.pad,
    "getitem": movement.index,
    "narrow": movement.narrow,
    "pixel_shuffle": movement.pixel_shuffle,
}

signature_of = cache(signature)


def convert(builder: Builder, node: Node) -> None:
    """Adds what computes `node`'s value, or raises `Unsupported`. An in-place operator changes nothing."""
    converter = CONVERTERS.get(operator_name(node))
    if converter is None:
        raise Unsupported("no converter")
    if not is_plain_float32(node):
        raise Unsupported("a result that is not float32 on the CPU")
    if example(node).requires_grad:
        raise Unsupported("gradients, which torch.no_grad() turns off")
    try:
        call = signature_of(converter).bind(builder, node, *node.args, **node.kwargs)
    except TypeError as error:
        raise Unsupported(f"other arguments: {error}") from None
    builder.labels = (node.name,)
    try:
        builder.define(node, converter(*call.args, **call.kwargs))
    except OutOfMemory:
        raise
    except Error as error:  # an operator's own check of its arguments and shapes
        raise Unsupported(str(error)) from None
