"""Converters for convolutions and fully connected layers."""

from collections.abc import Callable
from math import prod

import numpy as np

from upfold.support.errors import Unsupported
from upfold.frontends.tflite.builder import Builder
from upfold.frontends.tflite.elementwise import clamped, fused_bounds, require_real, same_type
from upfold.frontends.tflite.file import SourceOperator, SourceTensor
from upfold.frontends.tflite.value import Value
from upfold.frontends.tflite.windows import picture, sliding_windows, transposed_windows
from upfold.ir import quantized
from upfold.ir.encoding import UNBOUNDED, Bounds
from upfold.ir.ops.convolution import Convolution
from upfold.ir.ops.window import Window
from upfold.support.errors import Error
from upfold.support.types import Array


def convolution(builder: Builder, operator: SourceOperator) -> Value:
    x, weight = picture(builder.input(operator, 0)), _weight(builder, operator, rank=4, output_axis=0)
    windows = sliding_windows(operator, weight.shape[1:3], dilation_field=4)
    groups = max(x.shape[3] // weight.shape[3], 1)
    return _convolve(builder, operator, x, _last_axis_second, windows, fused_bounds(operator, 3), groups)


def depthwise(builder: Builder, operator: SourceOperator) -> Value:
    x, weight = picture(builder.input(operator, 0)), _weight(builder, operator, rank=4, output_axis=3)
    windows = sliding_windows(operator, weight.shape[1:3], dilation_field=5)
    return _convolve(builder, operator, x, _last_axis_first, windows, fused_bounds(operator, 4), x.shape[3])


def transposed(builder: Builder, operator: SourceOperator) -> Value:
    x, weight = picture(builder.input(operator, 2)), _weight(builder, operator, rank=4, output_axis=0)
    shape = tuple(builder.input(operator, 0).integers("an output shape", 4))
    options = operator.options
    windows = transposed_windows(
        x.shape, weight.shape, shape, options.integer(0, "b"), (options.integer(2), options.integer(1))
    )
    return _convolve(builder, operator, x, _last_axis_first, windows, fused_bounds(operator, 3), bias_index=3)


def transposed_with_bias(builder: Builder, operator: SourceOperator) -> Value:
    """MediaPipe's operator. Its options are a C structure, whose padding codes start at 1."""
    x, weight = picture(builder.input(operator, 0)), _weight(builder, operator, rank=4, output_axis=0)
    if operator.custom_options.size < 12:
        raise Error(f"its options must take 12 bytes, got {operator.custom_options.size}")
    padding, across, down = operator.custom_options[:12].view("<i4").tolist()
    shape = picture(builder.output_type(operator)).shape
    windows = transposed_windows(x.shape, weight.shape, shape, padding - 1, (down, across))
    return _convolve(builder, operator, x, _last_axis_first, windows, UNBOUNDED)


def fully_connected(builder: Builder, operator: SourceOperator) -> Value:
    if operator.options.integer(1, "b"):
        raise Unsupported("shuffled weights")
    x = builder.input(operator, 0)
    outputs, inputs = _weight(builder, operator, rank=2, output_axis=0).shape
    rows = prod(x.shape) // inputs
    row, windows = builder.reshape(x, (1, 1, rows, inputs)), (Window(1), Window(1))
    y = _convolve(builder, operator, row, lambda w: w[:, :, None, None], windows, fused_bounds(operator, 0))
    keep_axes = operator.options.integer(2, "B")
    return builder.reshape(y, (*x.shape[:-1], outputs) if keep_axes else (rows, outputs))


def _last_axis_first(weight: Array) -> Array:
    return weight.transpose(3, 0, 1, 2)


def _last_axis_second(weight: Array) -> Array:
    return weight.transpose(0, 3, 1, 2)


def _weight(builder: Builder, operator: SourceOperator, rank: int, output_axis: int) -> Value:
    weight = builder.input(operator, 1)
    if weight.known("weights").ndim != rank or 0 in weight.shape:
        raise Error(f"its weights must have {rank} axes, none empty; got shape {weight.shape}")
    if weight.quantization and np.ndim(weight.quantization.scale) and weight.quantized_axis != output_axis:
        raise Unsupported("weights that are scaled along another axis than their outputs")
    return weight


def _check_weight_encoding(operator: SourceOperator, x: Value, weight: Value) -> None:
    """LiteRT reads the weights refused here as if they were int8 with no zero point, or like the input."""
    if weight.quantization is None:
        return
    if weight.dtype != (x.dtype if x.eight_bit else np.int8):
        raise Unsupported(f"{x.dtype} input and {weight.dtype} weights")
    scale, zero = weight.quantization.scale, weight.quantization.zero_point
    takes_zero_point = operator.name == "FULLY_CONNECTED" and x.eight_bit and not isinstance(scale, tuple)
    if weight.dtype == np.int8 and not takes_zero_point and (any(zero) if isinstance(zero, tuple) else zero):
        raise Error("its int8 weights must have the zero point 0")


def _check_bias_encoding(
    bias: SourceTensor, input_scale: float, weight_scale: float | tuple[float, ...], like: Value
) -> None:
    """A bias is added to the integer sums, so it must be in their units. The tolerance is LiteRT's."""
    (scales, zeros), wanted = bias.scales_and_zeros(), input_scale * np.asarray(weight_scale)
    if not scales.size:
        return
    comparable = 1 in (scales.size, wanted.size) or scales.size == wanted.size
    if (
        not comparable
        or zeros[: scales.size].any()
        or not np.abs(scales - wanted).max() <= 0.02 * like.encoding.scale
    ):
        raise Error("its bias must have the input's scale times the weights', and the zero point 0")


def _convolve(
    builder: Builder,
    operator: SourceOperator,
    x: Value,
    arrange: Callable[[Array], Array],
    windows: tuple[Window, ...],
    bounds: Bounds,
    groups: int = 1,
    bias_index: int = 2,
) -> Value:
    """`arrange` puts the axes of the weights, which are the second input, in the graph's order."""
    like, weight = same_type(builder, operator, x), builder.input(operator, 1)
    bias = builder.input(operator, bias_index) if operator.has_input(bias_index) else None
    require_real(x)
    _check_weight_encoding(operator, x, weight)
    if not x.eight_bit:
        values = arrange(weight.real_values("weights")).copy()  # a view would keep the whole file alive
        op = Convolution(values, bias.real_values("a bias").flatten() if bias else None, windows, groups)
        return clamped(builder, builder.emit(op, [x], like), bounds)
    if weight.quantization is None:
        raise Unsupported(f"{x.dtype} input and weights that are not quantized")
    scale, zero = weight.quantization.scale, weight.quantization.zero_point
    sums_start = bias.known("a bias").flatten() if bias else None
    op = quantized.integer_convolution(arrange(weight.known("weights")), zero, sums_start, windows, groups)
    if bias:
        _check_bias_encoding(builder.source_tensor(operator, bias_index), x.encoding.scale, scale, like)
    result = quantized.convolve(builder.draft, builder.quantized(x), op, scale, like.encoding, bounds)
    return builder.made(result.name, like)
