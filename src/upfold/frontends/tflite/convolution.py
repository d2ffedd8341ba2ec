"""Converters for convolutions and matrix products."""

from dataclasses import replace

import numpy as np

from upfold.frontends.tflite.elementwise import clamped, fused_bounds
from upfold.frontends.tflite.operation import Operation
from upfold.frontends.tflite.tensor import Tensor
from upfold.frontends.tflite.windows import padding, picture, sliding_windows, transposed_windows
from upfold.ir import quantized
from upfold.ir.builder import Builder
from upfold.ir.composites import products
from upfold.ir.dims import product
from upfold.ir.encoding import UNBOUNDED, Bounds, Quantized
from upfold.ir.ops.conv import Conv, Filter
from upfold.ir.ops.window import Window
from upfold.ir.values import Value, constant
from upfold.support.errors import Error, Unsupported
from upfold.support.types import MAX_RANK, Array, Shape


def convolution(b: Builder, op: Operation, x: Value | None = None, spacing: Shape = (1, 1)) -> Value:
    """CONV_2D or DEPTHWISE_CONV_2D. It may be given another input, and a `spacing` that dilates it more."""
    depthwise = op.name == "DEPTHWISE_CONV_2D"  # its options have one more field, after the strides
    x, weight = picture(x or op.operand(0)), _weight(op, rank=4, output_axis=3 * depthwise)
    weight = weight.transpose((3, 0, 1, 2) if depthwise else (0, 3, 1, 2))
    windows = sliding_windows(op.options, weight.shape[2:], dilation_field=4 + depthwise)
    windows = tuple(replace(w, dilation=w.dilation * n) for w, n in zip(windows, spacing, strict=True))
    groups = max(op.scope.fixed(x.shape[3], "a count of channels") // weight.shape[1], 1)
    return _convolve(b, op, x, Conv(windows, groups), weight, fused_bounds(op, 3 + depthwise))


def convolution_3d(b: Builder, op: Operation) -> Value:
    x, weight = picture(op.operand(0), rank=5), _weight(op, rank=5, output_axis=4)
    windows = sliding_windows(op.options, weight.shape[:3], dilation_field=5)
    return _convolve(b, op, x, Conv(windows), weight.transpose(4, 3, 0, 1, 2), fused_bounds(op, 4))


def transposed(b: Builder, op: Operation) -> Value:
    x, weight = picture(op.operand(2)), _weight(op, rank=4, output_axis=0)
    shape, forward = tuple(op.sizes(0, "an output shape", 4)), sliding_windows(op.options, weight.shape[1:3])
    conv = Conv(transposed_windows(b, forward, x.shape, shape, weight.shape[0]))
    return _convolve(b, op, x, conv, weight.transpose(3, 0, 1, 2), fused_bounds(op, 3), (2, 3))


def transposed_3d(b: Builder, op: Operation) -> Value:
    x, weight = picture(op.operand(2), rank=5), _weight(op, rank=5, output_axis=3)
    forward = sliding_windows(op.options, weight.shape[:3], dilation_field=5)
    conv = Conv(
        transposed_windows(b, forward, x.shape, tuple(op.sizes(0, "an output shape", 5)), weight.shape[3])
    )
    return _convolve(b, op, x, conv, weight.transpose(4, 3, 0, 1, 2), fused_bounds(op, 4), (2, 3))


def transposed_with_bias(b: Builder, op: Operation) -> Value:
    """MediaPipe's operator. Its options are a C structure, whose padding codes start at 1."""
    x, weight = picture(op.operand(0)), _weight(op, rank=4, output_axis=0)
    if op.custom_options.size < 12:
        raise Error(f"its options must take 12 bytes, got {op.custom_options.size}")
    if len(declared := op.output.shape) != 4:
        raise Error(f"its output must have 4 axes, got shape {declared}")
    code, across, down = op.custom_options[:12].view("<i4").tolist()
    forward = tuple(
        Window(kernel, stride, padding=padding(code - 1))
        for kernel, stride in zip(weight.shape[1:3], (down, across), strict=True)
    )
    conv = Conv(transposed_windows(b, forward, x.shape, (x.shape[0], *declared[1:]), weight.shape[0]))
    return _convolve(b, op, x, conv, weight.transpose(3, 0, 1, 2), UNBOUNDED)


def fully_connected(b: Builder, op: Operation) -> Value:
    if op.options.integer(1, "b"):
        raise Unsupported("shuffled weights")
    x, bounds, keep_axes = op.operand(0), fused_bounds(op, 0), op.options.integer(2, "B")
    weight = constant(_weight(op, rank=2, output_axis=0)) if op.is_constant(1) else picture(op.number(1), 2)
    outputs, inputs = weight.shape
    rows = product(x.shape) // inputs
    shape = (*x.shape[:-1], outputs) if keep_axes else (rows, outputs)
    # With its axes apart, the input can be streamed and tiled along them.
    flat = x.shape if x.shape[-1:] == (inputs,) and x.rank <= MAX_RANK else (rows, inputs)
    if op.output.eight_bit and weight.is_constant:
        pixels = b.raise_rank(b.reshape(x, flat), 3)
        conv = Conv((Window(1, may_be_empty=True),) * (pixels.rank - 2))
        return b.reshape(
            _convolve(b, op, pixels, conv, weight.array[..., *[None] * len(conv.windows)], bounds), shape
        )
    matrix = constant(weight.array.T) if weight.is_constant else products.transpose_matrices(b, weight)
    bias = _bias(op, 2)
    if bias is not None:
        b.require.equal(bias.size, outputs, "it has {} outputs, but a bias of {}", outputs, bias.size)
    return b.reshape(clamped(b, products.matmul(b, b.reshape(op.real(0), flat), matrix, bias), bounds), shape)


def batch_matmul(b: Builder, op: Operation) -> Value:
    def factor(index: int, x: Value) -> Value:
        if x.rank < 2:
            raise Error(f"it needs tensors of at least 2 axes, got shape {x.shape}")
        return products.transpose_matrices(b, x) if op.options.integer(index, "B") else x

    op.tensor(1).require_real()
    if op.output.eight_bit and op.tensor(1).scale_count == 1:
        x, y = (Quantized(factor(index, op.operand(index)), op.tensor(index).encoding) for index in (0, 1))
        return quantized.matmul(b, x, y, op.output.encoding).value
    return products.matmul(b, factor(0, op.real(0)), factor(1, op.number(1)))


def _bias(op: Operation, index: int) -> Array | None:
    """Of a layer that runs in floats."""
    return op.reals(index, "a bias").ravel() if op.has(index) else None


def _weight(op: Operation, rank: int, output_axis: int) -> Array:
    """In float32, unless the layer is an 8-bit one."""
    tensor, layer = op.tensor(1), op.output
    weight = op.array(1, "weights") if layer.eight_bit else op.weights(1)
    if weight.ndim != rank or 0 in weight.shape:
        raise Error(f"its weights must have {rank} axes, none empty; got shape {weight.shape}")
    if tensor.quantization is None:
        return weight
    if tensor.scale_count > 1 and tensor.quantized_axis != output_axis:
        raise Unsupported("weights that are scaled along another axis than their outputs")
    # LiteRT reads the weights refused below as if they were int8 with no zero point, or like the input.
    takes_either = layer.dtype == "float32" and tensor.eight_bit and op.name in ("CONV_2D", "FULLY_CONNECTED")
    if tensor.dtype != (layer.dtype if layer.eight_bit else "int8") and not takes_either:
        raise Unsupported(f"{layer.dtype} input and {tensor.dtype} weights")
    takes_zero_point = op.name == "FULLY_CONNECTED" and layer.eight_bit and tensor.scale_count == 1
    if tensor.dtype == "int8" and not takes_zero_point:
        tensor.require_symmetric()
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
    op.tensor(data).require_real()
    x = b.to_channels_first(x)
    if not op.output.eight_bit:
        if x.is_integer:
            x = quantized.dequantize(b, Quantized(x, op.tensor(data).encoding))
        y = b.conv(x, Filter.of(conv, weight, _bias(op, bias)))
        return b.to_channels_last(clamped(b, y, bounds))
    if op.tensor(1).quantization is None:
        raise Unsupported(f"{op.output.dtype} input and weights that are not quantized")
    source, to = Quantized(x, op.tensor(data).encoding), op.output.encoding
    offsets = op.array(bias, "a bias").ravel() if op.has(bias) else None
    scales, zeros = op.tensor(1).scales_and_zeros()
    sums = quantized.integer_convolution(weight, zeros, offsets, conv.windows, conv.groups)
    if op.has(bias):
        _check_bias(op.tensor(bias), source.encoding.scale * scales.astype(np.float64), to.scale)
    return b.to_channels_last(quantized.convolve(b, source, sums, scales, to, bounds).value)


def _check_bias(bias: Tensor, wanted: Array, output_scale: float) -> None:
    """A bias is added to the integer sums, so it must be in their units. The tolerance is LiteRT's."""
    scales, zeros = bias.scales_and_zeros()
    if not scales.size:
        return
    comparable = 1 in (scales.size, wanted.size) or scales.size == wanted.size
    if not comparable or zeros[: scales.size].any() or not abs(scales - wanted).max() <= 0.02 * output_scale:
        raise Error("its bias must have the input's scale times the weights', and the zero point 0")
