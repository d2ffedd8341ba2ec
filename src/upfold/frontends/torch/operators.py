"""The PyTorch operators that upfold runs, and the converter of each."""

import operator
from collections.abc import Callable
from functools import partial

from torch.fx import Node

from upfold.frontends.torch import elementwise, movement, normalization, resize, windowed
from upfold.frontends.torch.arguments import call_converter
from upfold.frontends.torch.traced import example, is_plain_float32, operator_name
from upfold.frontends.torch.translation import Translation
from upfold.ir.expr import functions
from upfold.ir.expr.core import Expr
from upfold.ir.values import Value
from upfold.support.errors import Error, OutOfMemory, Unsupported

_RANKS = (1, 2, 3)

CONVOLUTIONS = {f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in _RANKS}
DROPOUTS = {"dropout", "alpha_dropout", *(f"dropout{rank}d" for rank in _RANKS)}
# These return their input's own memory whenever they can.
RESHAPES = {
    "view",
    "view_as",
    "reshape",
    "reshape_as",
    "flatten",
    "unflatten",
    "ravel",
    "squeeze",
    "unsqueeze",
}
CASTS = {"to", "float", "type_as", "contiguous", "detach"}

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
    "add": operator.add,
    "div": operator.truediv,
    "maximum": functions.maximum,
    "minimum": functions.minimum,
    "mul": operator.mul,
    "sub": operator.sub,
    "truediv": operator.truediv,
}

CONVERTERS: dict[str, Callable[..., Value]] = {
    **{name: partial(elementwise.unary, function) for name, function in _UNARY.items()},
    **{name: partial(elementwise.binary, function) for name, function in _BINARY.items()},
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
    "layer_norm": normalization.layer_norm,
    "softmax": normalization.softmax,
    "mean": partial(normalization.reduce, "mean"),
    "amax": partial(normalization.reduce, "max"),
    **{f"conv{rank}d": windowed.convolution for rank in _RANKS},
    **{f"conv_transpose{rank}d": windowed.transposed_convolution for rank in _RANKS},
    "linear": windowed.linear,
    **dict.fromkeys(("matmul", "mm", "bmm"), windowed.matmul),
    **{f"max_pool{rank}d": partial(windowed.max_pool, rank) for rank in _RANKS},
    **{f"avg_pool{rank}d": partial(windowed.average_pool, rank) for rank in _RANKS},
    **{f"adaptive_max_pool{rank}d": partial(windowed.adaptive_pool, "max") for rank in _RANKS},
    **{f"adaptive_avg_pool{rank}d": partial(windowed.adaptive_pool, "mean") for rank in _RANKS},
    "interpolate": resize.interpolate,
    **dict.fromkeys((*CASTS, "clone"), movement.same_values),
    **dict.fromkeys(RESHAPES, movement.reshape),
    "permute": movement.permute,
    **dict.fromkeys(("transpose", "t"), movement.transpose),
    **dict.fromkeys(DROPOUTS, movement.dropout),
    **dict.fromkeys(("cat", "concat", "concatenate"), movement.concatenate),
    "pad": movement.pad,
    "getitem": movement.index,
    "narrow": movement.narrow,
    "pixel_shuffle": movement.pixel_shuffle,
}


def convert(translation: Translation, node: Node) -> None:
    """Adds what computes `node`'s value, or raises `Unsupported`. An in-place operator changes nothing."""
    converter = CONVERTERS.get(operator_name(node))
    if converter is None:
        raise Unsupported("no converter")
    if not is_plain_float32(node):
        raise Unsupported("a result that is not float32 on the CPU")
    if example(node).requires_grad:
        raise Unsupported("gradients, which torch.no_grad() turns off")
    translation.builder.labels = (node.name,)
    try:
        translation.define(node, call_converter(converter, translation, node))
    except OutOfMemory:
        raise
    except Error as error:  # an operator's own check of its arguments and shapes
        raise Unsupported(str(error)) from None
