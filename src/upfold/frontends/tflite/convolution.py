"""Converters for convolutions and matrix products."""

from math import prod

import numpy as np

from upfold.frontends.tflite.elementwise import clamped, fused_bounds
from upfold.frontends.tflite.operation import Operation, sizes
from upfold.frontends.tflite.tensor import Tensor
from upfold.frontends.tflite.windows import picture, sliding_windows, transposed_windows
from upfold.ir import quantized
from upfold.ir.builder import Builder
from upfold.ir.composites import products
from upfold.ir.encoding import UNBOUNDED, Bounds, Quantized
from upfold.ir.ops.conv import Conv, Filter
from upfold.ir.ops.window import Window
from upfold.ir.values import Value
from upfold.support.errors import Error, Unsupported
from upfold.support.types import Array


def convolution(b: Builder, op: Operation) -> Value:
    x, weight = picture(op.operand(0)), _weight(op, rank=4, output_axis=0)
    windows = sliding_windows(op.options, weight.shape[1:3], dilation_field=4)
    groups = max(sizes(x)[3] // weight.shape[3], 1)
    return _convolve(b, op, x, Conv(windows, groups), weight.transpose(0, 3, 1, 2), fused_bounds(op, 3))


def depthwise(b: Builder, op: Operation) -> Value:
    x, weight = picture(op.operand(0)), _weight(op, rank=4, output_axis=3)
    windows = sliding_windows(op.options, weight.shape[1:3], dilation_field=5)
    return _convolve(b, op, x, Conv(windows, sizes(x)[3]), weight.transpose(3, 0, 1, 2), fused_bounds(op, 4))


def transposed(b: Builder, op: Operation) -> Value:
    x, weight = picture(op.operand(2)), _weight(op, rank=4, output_axis=0)
    shape, options = tuple(op.integers(0, "an output shape", 4)), op.options
    strides = (options.integer(2), options.integer(1))
    windows = transposed_windows(sizes(x), weight.shape, shape, options.integer(0, "b"), strides)
    return _convolve(b, op, x, Conv(windows), weight.transpose(3, 0, 1, 2), fused_bounds(op, 3), (2, 3))


def transposed_with_bias(b: Builder, op: Operation) -> Value:
    """MediaPipe's operator. Its options are a C structure, whose padding codes start at 1."""
    x, weight = picture(op.operand(0)), _weight(op, rank=4, output_axis=0)
    if op.custom_options.size < 12:
        raise Error(f"its options must take 12 bytes, got {op.custom_options.size}")
    padding, across, down = op.custom_options[:12].view("<i4").tolist()
    windows = transposed_windows(sizes(x), weight.shape, op.output.shape, padding - 1, (down, across))
    return _convolve(b, op, x, Conv(windows), weight.transpose(3, 0, 1, 2), UNBOUNDED)


def fully_connected(b: Builder, op: Operation) -> Value:
    """A 1x1 convolution, as `products.matmul` makes of floats."""
    if op.options.integer(1, "b"):
        raise Unsupported("shuffled weights")
    x, weight = op.operand(0), _weight(op, rank=2, output_axis=0)
    outputs, inputs = weight.shape
    rows = prod(sizes(x)) // inputs
    pixels = b.reshape(x, (1, 1, rows, inputs))
    y = _convolve(b, op, pixels, Conv((Window(1),) * 2), weight[..., None, None], fused_bounds(op, 0))
    keep_axes = op.options.integer(2, "B")
    return b.reshape(y, (*x.shape[:-1], outputs) if keep_axes else (rows, outputs))


def batch_matmul(b: Builder, op: Operation) -> Value:
    def factor(index: int) -> Value:
        if (x := op.operand(index)).rank < 2:
            raise Error(f"it needs tensors of at least 2 axes, got shape {x.shape}")
        adjoint = op.options.integer(index, "B")
        return b.transpose(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2)) if adjoint else x

    if op.output.dtype != "float32":
        raise Unsupported(f"type {op.output.dtype}")
    return products.matmul(b, factor(0), factor(1))


def _weight(op: Operation, rank: int, output_axis: int) -> Array:
    """In float32, unless the layer is an 8-bit one."""
    tensor, layer = op.tensor(1), op.output
    weight = op.array(1, "weights") if layer.eight_bit else op.reals(1, "weights")
    if weight.ndim != rank or 0 in weight.shape:
        raise Error(f"its weights must have {rank} axes, none empty; got shape {weight.shape}")
    if tensor.quantization is None:
        return weight
    if tensor.scale_count > 1 and tensor.quantized_axis != output_axis:
        raise Unsupported("weights that are scaled along another axis than their outputs")
    # LiteRT reads the weights refused below as if they were int8 with no zero point, or like the input.
    if tensor.dtype != (layer.dtype if layer.eight_bit else "int8"):
        raise Unsupported(f"{layer.dtype} input and {tensor.dtype} weights")
    takes_zero_point = op.name == "FULLY_CONNECTED" and layer.eight_bit and tensor.scale_count == 1
    if tensor.dtype == "int8" and not takes_zero_point and tensor.scales_and_zeros()[1].any():
        raise Error("its int8 weights must have the zero point 0")
    return weight


def _convolve(
    b: Builder,
    op: Operation,
    x: Value,
    conv: Conv,
    weight: Array,
    bounds: Bounds,
    places: tuple[int, int] = (0, 2),
) -> Value:
    """`places` are those of the data and the bias among the inputs."""
    data, bias = places
    op.require_real(data)
    x = b.to_channels_first(x)
    if not op.output.eight_bit:
        offsets = op.reals(bias, "a bias").flatten() if op.has(bias) else None
        y = b.conv(x, Filter.of(conv, weight.copy(), offsets))  # a view would keep the whole file alive
        return b.to_channels_last(clamped(b, y, bounds))
    if (quantization := op.tensor(1).quantization) is None:
        raise Unsupported(f"{op.output.dtype} input and weights that are not quantized")
    source, to = Quantized(x, op.tensor(data).encoding), op.output.encoding
    offsets = op.array(bias, "a bias").flatten() if op.has(bias) else None
    sums = quantized.integer_convolution(weight, quantization.zero_point, offsets, conv.windows, conv.groups)
    if op.has(bias):
        _check_bias(op.tensor(bias), source.encoding.scale * np.asarray(quantization.scale), to.scale)
    return b.to_channels_last(quantized.convolve(b, source, sums, quantization.scale, to, bounds).value)


def _check_bias(bias: Tensor, wanted: Array, output_scale: float) -> None:
    """A bias is added to the integer sums, so it must be in their units. The tolerance is LiteRT's."""
    scales, zeros = bias.scales_and_zeros()
    if not scales.size:
        return
    comparable = 1 in (scales.size, wanted.size) or scales.size == wanted.size
    if not comparable or zeros[: scales.size].any() or not abs(scales - wanted).max() <= 0.02 * output_scale:
        raise Error("its bias must have the input's scale times the weights', and the zero point 0")
