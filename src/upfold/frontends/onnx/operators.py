"""The table of supported operators."""

import operator
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from upfold.frontends.onnx import (
    constants,
    convolutions,
    elementwise,
    movement,
    products,
    quantization,
    slicing,
    statistics,
)
from upfold.frontends.onnx.call import Call
from upfold.frontends.onnx.regions import Regions
from upfold.frontends.onnx.resize import resize_op
from upfold.frontends.onnx.windowed import pool_op
from upfold.ir.expr import functions
from upfold.ir.expr.core import Expr
from upfold.ir.ops.base import Op
from upfold.ir.values import Value

Converter = Callable[[Regions, Call], Value | list[Value]]


class Operator(NamedTuple):
    convert: Converter | None  # None if it takes only constants and sizes
    # Any other attribute is refused: a later opset may add one that changes the result.
    attributes: tuple[str, ...] = ()
    most_inputs: int | None = 1  # in the newest opset
    fold: Converter | None = None  # for constants and sizes, where `convert` takes only floats


def primitive(op_of: Callable[[Call], Op]) -> Converter:
    return lambda b, node: b.add(op := op_of(node), node.value() if op.picks else node.real())


def _unary(function: Callable[..., Expr] | None, exact: str = "", **defaults: float) -> Operator:
    """`exact` is NumPy's name for it."""
    convert = partial(elementwise.unary, function, defaults) if function else None
    return Operator(convert, tuple(defaults), 1, partial(constants.exact, exact, count=1) if exact else None)


def _pairwise(function: Callable[..., Expr] | None, exact: str = "", count: int = 2) -> Operator:
    """Of `count` inputs, or with 0 of any number."""
    convert = partial(elementwise.pairwise, function, count=count) if function else None
    return Operator(
        convert, (), count or None, partial(constants.exact, exact, count=count) if exact else None
    )


def _comparison(exact: str) -> Operator:
    return Operator(None, (), 2, partial(constants.exact, exact, count=2, dtype="bool"))


_WINDOW = ("auto_pad", "dilations", "kernel_shape", "pads", "strides")
_QUANTIZATION = ("axis", "block_size", "output_dtype")
_REDUCTION = ("axes", "keepdims", "noop_with_empty_axes")
_RESIZE = (
    *("antialias", "axes", "coordinate_transformation_mode", "cubic_coeff_a", "exclude_outside"),
    *("extrapolation_value", "keep_aspect_ratio_policy", "mode", "nearest_mode"),
)
_CAST = ("saturate", "round_mode")
_VALUES = ("value", "value_float", "value_floats", "value_int", "value_ints")

OPERATORS: dict[str, Operator] = {
    "Conv": Operator(convolutions.convolution, (*_WINDOW, "group"), 3),
    "ConvTranspose": Operator(
        convolutions.convolution, (*_WINDOW, "group", "output_padding", "output_shape"), 3
    ),
    "ConvInteger": Operator(convolutions.conv_integer, (*_WINDOW, "group"), 4),
    "QLinearConv": Operator(convolutions.q_linear_conv, (*_WINDOW, "group"), 9),
    "QuantizeLinear": Operator(quantization.quantize_linear, (*_QUANTIZATION, "precision", "saturate"), 3),
    "DequantizeLinear": Operator(quantization.dequantize_linear, _QUANTIZATION, 3),
    "MatMul": Operator(products.matmul, (), 2),
    "Gemm": Operator(products.gemm, ("alpha", "beta", "transA", "transB"), 3),
    "AveragePool": Operator(primitive(pool_op), (*_WINDOW, "ceil_mode", "count_include_pad")),
    "MaxPool": Operator(primitive(pool_op), (*_WINDOW, "ceil_mode", "storage_order")),
    "Resize": Operator(primitive(resize_op), _RESIZE, 4),
    "Upsample": Operator(primitive(resize_op), ("mode", "scales"), 2),
    # Statistics
    "GlobalAveragePool": Operator(partial(statistics.global_pool, "mean")),
    "GlobalMaxPool": Operator(partial(statistics.global_pool, "max")),
    "ReduceMean": Operator(partial(statistics.reduction, "mean"), _REDUCTION, 2),
    "ReduceMax": Operator(partial(statistics.reduction, "max"), _REDUCTION, 2),
    "ReduceSum": Operator(
        partial(statistics.reduction, "sum"), _REDUCTION, 2, partial(constants.reduction, "add")
    ),
    "Softmax": Operator(statistics.softmax, ("axis",)),
    "BatchNormalization": Operator(
        statistics.batch_normalization, ("epsilon", "momentum", "spatial", "training_mode"), 5
    ),
    "LayerNormalization": Operator(statistics.layer_normalization, ("axis", "epsilon", "stash_type"), 3),
    "GroupNormalization": Operator(
        statistics.group_normalization, ("num_groups", "epsilon", "stash_type"), 3
    ),
    "InstanceNormalization": Operator(statistics.group_normalization, ("epsilon",), 3),
    # Movement
    "Concat": Operator(movement.concat, ("axis",), None),
    "DepthToSpace": Operator(movement.depth_to_space, ("blocksize", "mode")),
    "Dropout": Operator(movement.dropout, ("ratio", "seed"), 3),
    "Expand": Operator(movement.expand, (), 2),
    "Flatten": Operator(movement.flatten, ("axis",)),
    "Gather": Operator(slicing.gather, ("axis",), 2),
    "Identity": Operator(movement.identity),
    "Pad": Operator(movement.pad, ("mode", "pads", "value"), 4),
    "Reshape": Operator(movement.reshape, ("allowzero",), 2),
    "Slice": Operator(slicing.slice_, ("starts", "ends", "axes"), 5),
    "Split": Operator(slicing.split, ("axis", "split", "num_outputs"), 2),
    "Squeeze": Operator(movement.squeeze, ("axes",), 2),
    "Tile": Operator(movement.tile, (), 2),
    "Transpose": Operator(movement.transpose, ("perm",)),
    "Unsqueeze": Operator(movement.unsqueeze, ("axes",), 2),
    # Constants and sizes
    "Constant": Operator(constants.literal, _VALUES, 0),
    "ConstantOfShape": Operator(constants.constant_of_shape, ("value",)),
    "Shape": Operator(constants.shape, ("start", "end")),
    "Size": Operator(constants.size),
    "And": _comparison("logical_and"),
    "Equal": _comparison("equal"),
    "Greater": _comparison("greater"),
    "Less": _comparison("less"),
    "Mod": Operator(None, ("fmod",), 2, constants.modulo),
    "Not": _unary(None, "logical_not"),
    "Or": _comparison("logical_or"),
    "Range": Operator(None, ("stash_type",), 3, constants.range_),
    "ReduceL2": Operator(None, _REDUCTION, 2, partial(constants.reduction, "hypot")),
    "ReduceProd": Operator(None, _REDUCTION, 2, partial(constants.reduction, "multiply")),
    "Round": _unary(None, "rint"),
    "Where": Operator(None, (), 3, constants.where),
    # Elementwise
    "Cast": Operator(elementwise.cast, ("to", *_CAST), 1, constants.cast),
    "CastLike": Operator(elementwise.cast, _CAST, 2, constants.cast),
    "Add": _pairwise(operator.add, "add"),
    "Sub": _pairwise(operator.sub, "subtract"),
    "Mul": _pairwise(operator.mul, "multiply"),
    "Div": _pairwise(operator.truediv, "divide"),
    "PRelu": _pairwise(functions.leaky_relu),
    "Sum": _pairwise(operator.add, count=0),
    "Max": _pairwise(functions.maximum, "maximum", count=0),
    "Min": _pairwise(functions.minimum, "minimum", count=0),
    "Mean": Operator(elementwise.mean, (), None),
    "Pow": Operator(elementwise.power, (), 2, constants.power),
    "Celu": Operator(elementwise.celu, ("alpha",)),
    "Clip": Operator(elementwise.clip, ("min", "max"), 3, constants.clip),
    "Gelu": Operator(elementwise.gelu, ("approximate",)),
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
