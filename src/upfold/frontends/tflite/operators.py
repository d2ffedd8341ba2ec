"""Every TFLite operator that upfold converts, by name."""

from collections.abc import Callable
from functools import partial

from upfold.frontends.tflite import convolution, elementwise, indexing, movement, pooling
from upfold.frontends.tflite.builder import Builder
from upfold.frontends.tflite.file import SourceOperator
from upfold.frontends.tflite.value import Value
from upfold.ir.expr import functions
from upfold.ir.expr.core import Expr, apply

# Gives the operator's output, or a list of them.
Converter = Callable[[Builder, SourceOperator], Value | list[Value]]

_UNARY: dict[str, Callable[[Expr], Expr]] = {
    "ABS": functions.absolute,
    "CEIL": functions.ceil,
    "ELU": functions.elu,
    "EXP": functions.exp,
    "FLOOR": functions.floor,
    "HARD_SWISH": functions.hard_swish,
    "LOG": functions.log,
    "LOGISTIC": functions.sigmoid,
    "NEG": Expr.__neg__,
    "ROUND": lambda x: apply("round", x),
    "RSQRT": lambda x: 1.0 / functions.sqrt(x),
    "SQRT": functions.sqrt,
    "SQUARE": lambda x: x * x,
    "TANH": functions.tanh,
}
_BINARY: dict[str, Callable[[Expr, Expr], Expr]] = {
    "ADD": Expr.__add__,
    "DIV": Expr.__truediv__,
    "FLOOR_DIV": lambda a, b: functions.floor(a / b),
    "MAXIMUM": functions.maximum,
    "MINIMUM": functions.minimum,
    "MUL": Expr.__mul__,
    "PRELU": functions.leaky_relu,
    "SQUARED_DIFFERENCE": lambda a, b: (difference := a - b) * difference,
    "SUB": Expr.__sub__,
}

OPERATORS: dict[str, Converter] = {
    **{name: partial(elementwise.unary, function) for name, function in _UNARY.items()},
    **{name: partial(elementwise.binary, function) for name, function in _BINARY.items()},
    "RELU": partial(elementwise.clamp, (0.0, None)),
    "RELU6": partial(elementwise.clamp, (0.0, 6.0)),
    "RELU_N1_TO_1": partial(elementwise.clamp, (-1.0, 1.0)),
    "LEAKY_RELU": elementwise.leaky_relu,
    "GELU": elementwise.gelu,
    "CAST": elementwise.cast,
    "QUANTIZE": elementwise.quantize,
    "DEQUANTIZE": elementwise.dequantize,
    "CONV_2D": convolution.convolution,
    "DEPTHWISE_CONV_2D": convolution.depthwise,
    "TRANSPOSE_CONV": convolution.transposed,
    "Convolution2DTransposeBias": convolution.transposed_with_bias,
    "FULLY_CONNECTED": convolution.fully_connected,
    "AVERAGE_POOL_2D": partial(pooling.pool, "mean"),
    "MAX_POOL_2D": partial(pooling.pool, "max"),
    "MEAN": partial(pooling.reduction, "mean"),
    "REDUCE_MAX": partial(pooling.reduction, "max"),
    "SOFTMAX": pooling.softmax,
    "RESIZE_BILINEAR": partial(pooling.resize, "linear"),
    "RESIZE_NEAREST_NEIGHBOR": partial(pooling.resize, "nearest"),
    "DENSIFY": movement.densify,
    "SHAPE": movement.shape_of,
    "RESHAPE": movement.reshape,
    "SQUEEZE": movement.squeeze,
    "EXPAND_DIMS": movement.expand_dims,
    "CONCATENATION": movement.concatenation,
    "PACK": movement.pack,
    "UNPACK": movement.unpack,
    "SPLIT": movement.split,
    "SLICE": movement.slice_by_size,
    "STRIDED_SLICE": movement.strided_slice,
    "PAD": movement.pad,
    "PADV2": movement.pad,
    "MIRROR_PAD": movement.mirror_pad,
    "DEPTH_TO_SPACE": movement.depth_to_space,
    "ARG_MAX": indexing.arg_max,
    "GATHER": indexing.gather,
    "GATHER_ND": indexing.gather_nd,
}
