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
    quantization,
    resize,
    slicing,
    windowed,
)
from upfold.frontends.onnx.builder import Builder
from upfold.frontends.onnx.source_node import SourceNode
from upfold.ir.expr import functions
from upfold.ir.expr.core import Expr


class Operator(NamedTuple):
    convert: Callable[[Builder, SourceNode], None]
    # Any other attribute is refused: a later opset may add one that changes the result.
    attributes: tuple[str, ...] = ()
    most_inputs: int | None = 1  # in the newest opset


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
    "Conv": Operator(convolutions.convolution, (*_WINDOW, "group"), most_inputs=3),
    "ConvTranspose": Operator(
        convolutions.convolution, (*_WINDOW, "group", "output_padding", "output_shape"), most_inputs=3
    ),
    "ConvInteger": Operator(convolutions.conv_integer, (*_WINDOW, "group"), most_inputs=4),
    "QLinearConv": Operator(convolutions.q_linear_conv, (*_WINDOW, "group"), most_inputs=9),
    "QuantizeLinear": Operator(
        quantization.quantize_linear, (*_QUANTIZATION, "precision", "saturate"), most_inputs=3
    ),
    "DequantizeLinear": Operator(quantization.dequantize_linear, _QUANTIZATION, most_inputs=3),
    "AveragePool": Operator(partial(windowed.pool, "mean"), (*_WINDOW, "ceil_mode", "count_include_pad")),
    "MaxPool": Operator(partial(windowed.pool, "max"), (*_WINDOW, "ceil_mode", "storage_order")),
    "GlobalAveragePool": Operator(partial(windowed.global_pool, "mean")),
    "GlobalMaxPool": Operator(partial(windowed.global_pool, "max")),
    "ReduceMean": Operator(partial(windowed.reduction, "mean"), _REDUCTION, most_inputs=2),
    "ReduceMax": Operator(partial(windowed.reduction, "max"), _REDUCTION, most_inputs=2),
    "Resize": Operator(resize.resize, _RESIZE, most_inputs=4),
    "Upsample": Operator(resize.resize, ("mode", "scales"), most_inputs=2),
    "Cast": Operator(movement.cast, ("to", "saturate", "round_mode")),
    "Concat": Operator(movement.concat, ("axis",), most_inputs=None),
    "DepthToSpace": Operator(movement.depth_to_space, ("blocksize", "mode")),
    "Dropout": Operator(movement.dropout, ("ratio", "seed"), most_inputs=3),
    "Identity": Operator(movement.identity),
    "Pad": Operator(movement.pad, ("mode", "pads", "value"), most_inputs=4),
    "Shape": Operator(constants.shape, ("start", "end")),
    "Slice": Operator(slicing.slice_, ("starts", "ends", "axes"), most_inputs=5),
    "Split": Operator(slicing.split, ("axis", "split", "num_outputs"), most_inputs=2),
    "Squeeze": Operator(movement.squeeze, ("axes",), most_inputs=2),
    "Unsqueeze": Operator(movement.unsqueeze, ("axes",), most_inputs=2),
    "BatchNormalization": Operator(
        elementwise.batch_normalization, ("epsilon", "momentum", "spatial", "training_mode"), most_inputs=5
    ),
    "Add": Operator(partial(elementwise.binary, operator.add), most_inputs=2),
    "Sub": Operator(partial(elementwise.binary, operator.sub), most_inputs=2),
    "Mul": Operator(partial(elementwise.binary, operator.mul), most_inputs=2),
    "Div": Operator(partial(elementwise.binary, operator.truediv), most_inputs=2),
    "PRelu": Operator(partial(elementwise.binary, functions.leaky_relu), most_inputs=2),
    "Sum": Operator(partial(elementwise.variadic, operator.add), most_inputs=None),
    "Max": Operator(partial(elementwise.variadic, functions.maximum), most_inputs=None),
    "Min": Operator(partial(elementwise.variadic, functions.minimum), most_inputs=None),
    "Mean": Operator(elementwise.mean, most_inputs=None),
    "Pow": Operator(elementwise.power, most_inputs=2),
    "Celu": Operator(elementwise.celu, ("alpha",)),
    "Clip": Operator(elementwise.clip, ("min", "max"), most_inputs=3),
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
