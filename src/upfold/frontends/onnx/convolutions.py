"""Converters for float and 8-bit convolutions."""

import numpy as np

from upfold.frontends.onnx.call import BYTES, Call
from upfold.frontends.onnx.quantization import unsigned_encoding, zero_point
from upfold.frontends.onnx.regions import Packed, Regions
from upfold.frontends.onnx.table import Operator
from upfold.frontends.onnx.windowed import WINDOW, kernel_windows
from upfold.ir import quantized
from upfold.ir.encoding import Quantized
from upfold.ir.ops.conv import Conv, Filter
from upfold.ir.quantization import Quantization
from upfold.ir.values import Value, constant
from upfold.support.errors import Error
from upfold.support.types import Array

# Tools work out a bias's scale in either precision, which leaves a rounding or two of float32 between them.
_SAME_SCALE = 2.0**-22


def convolution(b: Regions, node: Call) -> Value:
    windows = kernel_windows(node, node.constant(1, "weights", bulk=True))
    if node.has_input(2):
        node.constant(2, "a bias")
    weights = [node.real(index) for index in ((1, 2) if node.has_input(2) else (1,))]
    wide = [x if x.dtype == "float32" else constant(x.array, "float32") for x in weights]
    conv = Filter(Conv(windows, node.integer("group", 1)), *wide)
    source = b.dequantized.get(node.real())
    return (source and _in_integers(b, node, source, conv)) or b.conv(node.real(), conv)


def conv_integer(b: Regions, node: Call) -> Value:
    conv = _integer_filter(node, 1, 3, None)
    return quantized.sum_products(b, _source(b, node, np.ones(()), 2), conv)


def q_linear_conv(b: Regions, node: Call) -> Value:
    conv = _integer_filter(node, 3, 5, node.constant(8, "a bias") if node.has_input(8) else None)
    x_scale, weight_scale, y_scale = (node.floats(index, "a scale") for index in (1, 4, 6))
    y_zero, dtype = zero_point(node, 7), node.value(7).dtype
    source, to = _source(b, node, x_scale, 2), unsigned_encoding(dtype, y_scale, y_zero)
    return b.stored_as(dtype, quantized.convolve(b, source, conv, weight_scale.ravel().tolist(), to).value)


def _integer_filter(node: Call, weight_index: int, zero_index: int, bias: Array | None) -> Filter:
    weight = node.constant(weight_index, "weights", bulk=True)
    zeros = Quantization(1.0, zero_point(node, zero_index).ravel()).zero_point
    windows, groups = kernel_windows(node, weight), node.integer("group", 1)
    return quantized.integer_convolution(weight, zeros, bias, windows, groups)


def _source(b: Regions, node: Call, scale: Array, zero_index: int) -> Quantized:
    x = node.value()
    return Quantized(b.unsigned(x), unsigned_encoding(x.dtype, scale, zero_point(node, zero_index)))


def _in_integers(b: Regions, node: Call, source: Quantized, conv: Filter) -> Value | None:
    """Sums in integers if the weight allows it. A bias that cannot join those sums is added in float."""
    conv.check()
    weight, op = b.packed.get(node.value(1)), conv.op
    if weight is None or weight.values.dtype.name not in BYTES:
        return None
    if weight.scale.size not in (1, weight.scale.shape[op.transposed]):
        return None  # the scale varies within a sum
    # A transposed weight's second axis holds the outputs of one group.
    scales, zeros = (np.resize(values, conv.out_channels) for values in (weight.scale, weight.zero))
    try:
        by_channel = Quantization(scales, zeros)
        integer = quantized.integer_convolution(
            weight.values, by_channel.zero_point, None, op.windows, op.groups
        )
    except Error:  # a scale of zero, or sums past int32
        return None
    bias = b.packed.get(node.value(2)) if node.has_input(2) else None
    if bias and _is_in_steps(bias, scales * np.float32(source.encoding.scale), integer.largest_sum):
        integer = Filter(integer.op, integer.weight_value, constant(bias.values))
    total = quantized.sum_products(b, source, integer)
    sums = quantized.Sums(total, integer, source.encoding.quantization, by_channel)
    float_bias = conv.bias if integer.bias is None else None
    y = quantized.dequantize_sums(b, sums, float_bias, node.value().dtype)
    if float_bias is None:
        b.sums[y] = sums
    return y


def _is_in_steps(bias: Packed, scales: Array, largest_sum: int) -> bool:
    """Whether `bias` counts in the unit of the sums, and leaves them within int32."""
    return (
        bias.values.dtype == np.int32
        and not bias.zero.any()
        and np.allclose(bias.scale, scales, rtol=_SAME_SCALE, atol=0)
        and largest_sum + int(np.abs(bias.values.astype(np.int64)).max()) < 2**31
    )


OPERATORS = {
    "Conv": Operator(convolution, (*WINDOW, "group"), 3),
    "ConvTranspose": Operator(convolution, (*WINDOW, "group", "output_padding", "output_shape"), 3),
    "ConvInteger": Operator(conv_integer, (*WINDOW, "group"), 4),
    "QLinearConv": Operator(q_linear_conv, (*WINDOW, "group"), 9),
}
