"""Converters for float and 8-bit convolutions."""

from dataclasses import replace

import numpy as np

from upfold.frontends.onnx.builder import Builder, Packed
from upfold.frontends.onnx.quantization import BYTES, held_encoding, zero_point
from upfold.frontends.onnx.source_node import SourceNode
from upfold.frontends.onnx.windowed import check_input_rank, kernel_windows
from upfold.ir import quantized
from upfold.ir.encoding import Quantized
from upfold.ir.ops.convolution import Convolution
from upfold.ir.quantization import Quantization
from upfold.support.errors import Error
from upfold.support.types import Array

# Tools work out a bias's scale in either precision, which leaves a rounding or two of float32 between them.
_SAME_SCALE = 2.0**-22


def convolution(builder: Builder, node: SourceNode) -> None:
    weight = builder.floats(node, 1, "weights", bulk=True)
    bias = builder.floats(node, 2, "a bias") if node.has_input(2) else None
    op = Convolution(weight, bias, kernel_windows(node, weight), node.integer("group", 1))
    check_input_rank(builder, node, op.windows)
    source = builder.regions.dequantized.get(builder.tensor(node.input(0)))
    if not (source and _emit_integer(builder, node, source, op)):
        builder.emit(node, op, [node.input(0)])


def conv_integer(builder: Builder, node: SourceNode) -> None:
    op = _integer_op(builder, node, 1, 3, None)
    quantized.sum_products(builder, _source(builder, node, np.ones(()), 2), op, node.output)


def q_linear_conv(builder: Builder, node: SourceNode) -> None:
    op = _integer_op(builder, node, 3, 5, builder.constant(node, 8, "a bias") if node.has_input(8) else None)
    x_scale, weight_scale, y_scale = (builder.floats(node, index, "a scale") for index in (1, 4, 6))
    y_zero, dtype = zero_point(builder, node, 7), builder.type_of(node.input(7))
    source, to = _source(builder, node, x_scale, 2), held_encoding(dtype, y_scale, y_zero)
    result = quantized.convolve(builder, source, op, weight_scale.ravel().tolist(), to)
    builder.hold(node.output, result.name, dtype)


def _integer_op(
    builder: Builder, node: SourceNode, weight_index: int, zero_index: int, bias: Array | None
) -> Convolution:
    weight = builder.constant(node, weight_index, "weights", bulk=True)
    zeros = Quantization(1.0, zero_point(builder, node, zero_index).ravel()).zero_point
    op = quantized.integer_convolution(
        weight, zeros, bias, kernel_windows(node, weight), node.integer("group", 1)
    )
    check_input_rank(builder, node, op.windows)
    return op


def _source(builder: Builder, node: SourceNode, scale: Array, zero_index: int) -> Quantized:
    x = node.input(0)
    encoding = held_encoding(builder.type_of(x), scale, zero_point(builder, node, zero_index))
    return Quantized(builder.tensor(x), encoding)


def _emit_integer(builder: Builder, node: SourceNode, source: Quantized, op: Convolution) -> bool:
    """Sums in integers if the weight allows it. A bias that cannot join those sums is added in float."""
    weight = builder.packed.get(node.input(1))
    if weight is None or weight.values.dtype.name not in BYTES:
        return False
    if weight.scale.size not in (1, weight.scale.shape[op.transposed]):
        return False  # the scale varies within a sum
    # A transposed weight's second axis holds the outputs of one group.
    scales, zeros = (np.resize(values, op.out_channels) for values in (weight.scale, weight.zero))
    try:
        by_channel = Quantization(scales, zeros)
        integer = quantized.integer_convolution(
            weight.values, by_channel.zero_point, None, op.windows, op.groups
        )
    except Error:  # a scale of zero, or sums past int32
        return False
    bias = builder.packed.get(node.input(2)) if op.bias is not None else None
    if bias and _is_in_steps(bias, scales * np.float32(source.encoding.scale), integer.largest_sum):
        integer = replace(integer, bias=bias.values)
    name = quantized.sum_products(builder, source, integer)
    sums = quantized.Sums(name, integer, source.encoding.quantization, by_channel)
    float_bias = op.bias if integer.bias is None else None
    builder.regions.dequantize_sums(sums, float_bias, builder.type_of(node.input(0)), node.output)
    return True


def _is_in_steps(bias: Packed, scales: Array, largest_sum: int) -> bool:
    """Whether `bias` counts in the unit of the sums, and leaves them within int32."""
    return (
        bias.values.dtype == np.int32
        and not bias.zero.any()
        and np.allclose(bias.scale, scales, rtol=_SAME_SCALE, atol=0)
        and largest_sum + int(np.abs(bias.values.astype(np.int64)).max()) < 2**31
    )
