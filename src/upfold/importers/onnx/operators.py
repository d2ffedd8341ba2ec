"""The table of supported operators."""

import operator
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from upfold.expr import functions
from upfold.expr.core import Expr
from upfold.importers.onnx import (
    constants,
    convolutions,
    elementwise,
    movement,
    quantization,
    resize,
    slicing,
    windowed,
)
from upfold.importers.onnx.builder import Builder
from upfold.importers.onnx.source_node import SourceNode


class Operator(NamedTuple):
    convert: Callable[[Builder, SourceNode], None]
    # Any other attribute is refused: a later opset may add one that changes the result.
    attributes: tuple[str, ...] = ()


def _unary(function: Callable[..., Expr], **defaults: float) -> Operator:
    return Operator(partial(elementwise.unary, function, defaults), tuple(defaults))


_WINDOW = ("auto_pad", "dilations", "kernel_shape", "pads", "strides")
_QUANTIZATION = ("axis", "block_size", "output_dtype")
_REDUCTION = ("axes", "keepdims", "noop_with_empty_axes")
_RESIZE = (
    *("antialias", "axes", "coordinate_transformation_mode", "cubic_coeff_a", "exclude_outside"),
    *("extrapolation_value", "keep_aspect_ratio_policy", "mode", "nearest_mode"),
)

OPERATORS: dict[str, Operator] = {
    "Conv": Operator(convolutions.convolution, (*_WINDOW, "group")),
    "ConvTranspose": Operator(
        convolutions.convolution, (*_WINDOW, "group", "output_padding", "output_shape")
    ),
    "ConvInteger": Operator(convolutions.conv_integer, (*_WINDOW, "group")),
    "QLinearConv": Operator(convolutions.q_linear_conv, (*_WINDOW, "group")),
    "QuantizeLinear": Operator(quantization.quantize_linear, (*_QUANTIZATION, "precision", "saturate")),
    "DequantizeLinear": Operator(quantization.dequantize_linear, _QUANTIZATION),
    "AveragePool": Operator(partial(windowed.pool, "mean"), (*_WINDOW, "ceil_mode", "count_include_pad")),
    "MaxPool": Operator(partial(windowed.pool, "max"), (*_WINDOW, "ceil_mode", "storage_order")),
    "GlobalAveragePool": Operator(partial(windowed.global_pool, "mean")),
    "GlobalMaxPool": Operator(partial(windowed.global_pool, "max")),
    "ReduceMean": Operator(partial(windowed.reduction, "mean"), _REDUCTION),
    "ReduceMax": Operator(partial(windowed.reduction, "max"), _REDUCTION),
    "Resize": Operator(resize.resize, _RESIZE),
    "Upsample": Operator(resize.upsample, ("mode", "scales")),
    "Cast": Operator(movement.cast, ("to", "saturate", "round_mode")),
    "Concat": Operator(movement.concat, ("axis",)),
    "DepthToSpace": Operator(movement.depth_to_space, ("blocksize", "mode")),
    "Dropout": Operator(movement.dropout, ("ratio", "seed")),
    "Identity": Operator(movement.identity),
    "Pad": Operator(movement.pad, ("mode", "pads", "value")),
    "Shape": Operator(constants.shape, ("start", "end")),
    "Slice": Operator(slicing.slice_, ("starts", "ends", "axes")),
    "Split": Operator(slicing.split, ("axis", "split", "num_outputs")),
    "Squeeze": Operator(movement.squeeze, ("axes",)),
    "Unsqueeze": Operator(movement.unsqueeze, ("axes",)),
    "BatchNormalization": Operator(
        elementwise.batch_normalization, ("epsilon", "momentum", "spatial", "training_mode")
    ),
    "Add": Operator(partial(elementwise.binary, operator.add)),
    "Sub": Operator(partial(elementwise.binary, operator.sub)),
    "Mul": Operator(partial(elementwise.binary, operator.mul)),
    "Div": Operator(partial(elementwise.binary, operator.truediv)),
    "PRelu": Operator(partial(elementwise.binary, functions.leaky_relu)),
    "Sum": Operator(partial(elementwise.variadic, operator.add)),
    "Max": Operator(partial(elementwise.variadic, functions.maximum)),
    "Min": Operator(partial(elementwise.variadic, functions.minimum)),
    "Mean": Operator(elementwise.mean),
    "Pow": Operator(elementwise.power),
    "Celu": Operator(elementwise.celu, ("alpha",)),
    "Clip": Operator(elementwise.clip, ("min", "max")),
    "Gelu": Operator(elementwise.gelu, ("approximate",)),
    "Abs": _unary(functions.absolute),
    "Ceil": _unary(functions.ceil),
    "Elu": _unary(functions.elu, alpha=1.0),
    "Erf": _unary(functions.erf),
    "Exp": _unary(functions.exp),
    "Floor": _unary(functions.floor),
    "HardSigmoid": _unary(functions.hard_sigmoid, alpha=0.2, beta=0.5),
    "HardSwish": _unary(functions.hard_swish),
    "LeakyRelu": _unary(functions.leaky_relu, alpha=0.01),
    "Log": _unary(functions.log),
    "Mish": _unary(functions.mish),
    "Neg": _unary(operator.neg),
    "Reciprocal": _unary(lambda x: 1.0 / x),
    "Relu": _unary(functions.relu),
    "Selu": _unary(functions.selu, alpha=functions.SELU_ALPHA, gamma=functions.SELU_GAMMA),
    "Sigmoid": _unary(functions.sigmoid),
    "Sign": _unary(functions.sign),
    "Softplus": _unary(functions.softplus),
    "Softsign": _unary(functions.softsign),
    "Sqrt": _unary(functions.sqrt),
    "Swish": _unary(functions.silu, alpha=1.0),
    "Tanh": _unary(functions.tanh),
    "ThresholdedRelu": _unary(functions.thresholded_relu, alpha=1.0),
}
