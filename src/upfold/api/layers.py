"""Prepared layers: weights are copied and packed once, then used for inputs of any size."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from upfold.algorithms.resize_taps import Mode
from upfold.api.layer_base import Layer
from upfold.api.layer_graph import BYTES, FLOATS, LayerOp, LayerQuantization
from upfold.ir.expr.activations import Activation
from upfold.ir.ops import conv
from upfold.ir.ops.conv import Filter, check_weight_shape
from upfold.ir.ops.resize import Resize
from upfold.ir.ops.window import TransposedWindow, Window
from upfold.ir.quantization import Quantization
from upfold.ir.quantized import integer_convolution
from upfold.runtime import arguments
from upfold.runtime.arguments import Integers, PaddingArgument, Scales
from upfold.runtime.arrays import as_weights
from upfold.support.errors import Error
from upfold.support.types import Array, Layout, Method, Numerics, Precision, Shape


class Conv(Layer):
    """Convolution in 1-D to 3-D. `weight` is (out, in/groups, *kernel) in either layout."""

    def __init__(
        self,
        weight: ArrayLike,
        bias: ArrayLike | None = None,
        *,
        stride: Integers = 1,
        padding: PaddingArgument = 0,
        dilation: Integers = 1,
        groups: int = 1,
        activation: Activation = None,
        input_quant: Quantization | None = None,
        weight_quant: Quantization | None = None,
        output_quant: Quantization | None = None,
        layout: Layout = "channels_first",
        method: Method = "auto",
        precision: Precision = "float32",
        device: str = "cpu",
    ) -> None:
        quantization = LayerQuantization.from_keywords(
            input_quant=input_quant, weight_quant=weight_quant, output_quant=output_quant
        )
        super().__init__(activation, layout, Numerics(method, precision), device, quantization)
        weight, bias = _read_weights(weight, bias, quantization)
        windows = _windows(weight, stride, padding, dilation)
        self._add(weight.ndim, _convolution(weight, bias, windows, groups, quantization))


class ConvTranspose(Layer):
    """Transposed convolution in 1-D to 3-D. `weight` is (in, out/groups, *kernel) in either layout."""

    def __init__(
        self,
        weight: ArrayLike,
        bias: ArrayLike | None = None,
        *,
        stride: Integers = 1,
        padding: PaddingArgument = 0,
        output_padding: Integers = 0,
        output_size: Integers | None = None,
        dilation: Integers = 1,
        groups: int = 1,
        activation: Activation = None,
        input_quant: Quantization | None = None,
        weight_quant: Quantization | None = None,
        output_quant: Quantization | None = None,
        layout: Layout = "channels_first",
        method: Method = "auto",
        precision: Precision = "float32",
        device: str = "cpu",
    ) -> None:
        quantization = LayerQuantization.from_keywords(
            input_quant=input_quant, weight_quant=weight_quant, output_quant=output_quant
        )
        super().__init__(activation, layout, Numerics(method, precision), device, quantization)
        weight, bias = _read_weights(weight, bias, quantization)
        windows = _transposed(_windows(weight, stride, padding, dilation), output_padding, output_size)
        self._add(weight.ndim, _convolution(weight, bias, windows, groups, quantization))


class DepthwiseConv(Layer):
    """Convolves each channel by itself. `weight` is (channels * multiplier, 1, *kernel) in either layout.

    The depth multiplier follows from the input's channel count, unless `groups` fixes that count.
    """

    def __init__(
        self,
        weight: ArrayLike,
        bias: ArrayLike | None = None,
        *,
        stride: Integers = 1,
        padding: PaddingArgument = 0,
        dilation: Integers = 1,
        groups: int | None = None,
        activation: Activation = None,
        input_quant: Quantization | None = None,
        weight_quant: Quantization | None = None,
        output_quant: Quantization | None = None,
        layout: Layout = "channels_first",
        method: Method = "auto",
        precision: Precision = "float32",
        device: str = "cpu",
    ) -> None:
        quantization = LayerQuantization.from_keywords(
            input_quant=input_quant, weight_quant=weight_quant, output_quant=output_quant
        )
        super().__init__(activation, layout, Numerics(method, precision), device, quantization)
        weight, bias = _read_weights(weight, bias, quantization)
        if weight.shape[1] != 1:
            raise Error(f"weight must have shape (channels * multiplier, 1, *kernel), got {weight.shape}")
        windows = _windows(weight, stride, padding, dilation)
        self._filter = _convolution(
            weight, bias, windows, len(weight) if groups is None else groups, quantization
        )
        self._add(weight.ndim, self._filter)
        self._by_channels = {self._filter.op.groups: self._filter}
        self._channels_fixed = groups is not None
        self._channel_axis = 1 if layout == "channels_first" else -1

    def _select(self, shape: Shape) -> LayerOp:
        usual = super()._select(shape)
        if self._channels_fixed:
            return usual
        channels = shape[self._channel_axis]
        if channels not in self._by_channels:
            if channels == 0 or self._filter.out_channels % channels:
                raise Error(
                    f"the input has {channels} channels, but the weight expects "
                    f"{self._filter.out_channels} or a divisor of it"
                )
            self._by_channels[channels] = replace(self._filter, op=replace(self._filter.op, groups=channels))
        return self._by_channels[channels]


class Upsample(Layer):
    """Resizes the spatial axes by `scale` or to `size`, as PyTorch's `interpolate` does.

    8-bit input needs no quantization keywords, and `output_quant` is by default `input_quant`.
    """

    _dtypes_without_quantization = FLOATS + BYTES

    def __init__(
        self,
        scale: Scales | None = None,
        *,
        size: Integers | None = None,
        mode: Mode = "nearest",
        align_corners: bool | None = None,
        activation: Activation = None,
        input_quant: Quantization | None = None,
        output_quant: Quantization | None = None,
        layout: Layout = "channels_first",
        method: Method = "auto",
        precision: Precision = "float32",
        device: str = "cpu",
    ) -> None:
        quantization = LayerQuantization.from_keywords(
            input_quant=input_quant, output_quant=input_quant if output_quant is None else output_quant
        )
        super().__init__(activation, layout, Numerics(method, precision), device, quantization)
        if align_corners not in (None, False, True):
            raise Error(f"align_corners must be True or False, got {align_corners!r}")
        name, value = ("scale", scale) if size is None else ("size", size)
        items = arguments.sequence(value)
        if items is not None and not 1 <= len(items) <= 3:
            raise Error(f"{name} must be one value, or one for each of 1 to 3 spatial axes, got {value!r}")
        # A single value suits any number of axes.
        for axes in (1, 2, 3) if items is None else (len(items),):
            scales = None if scale is None else arguments.scales(scale, axes)
            sizes = None if size is None else arguments.integers("size", size, axes)
            self._add(axes + 2, Resize.like_torch(axes, mode, scales, sizes, bool(align_corners)))


def _read_weights(
    weight: ArrayLike, bias: ArrayLike | None, quantization: LayerQuantization | None
) -> tuple[Array, Array | None]:
    weight, bias = as_weights(weight, bias, quantization is not None)
    check_weight_shape(weight.shape)
    return weight, bias


def _convolution(
    weight: Array,
    bias: Array | None,
    windows: tuple[Window, ...],
    groups: int,
    quantization: LayerQuantization | None,
) -> Filter:
    """The operator, with its own copies of the arrays."""
    groups = arguments.integer("groups", groups)
    own_bias = None if bias is None else bias.astype(np.int32 if quantization else np.float32)
    if quantization:
        return integer_convolution(weight, quantization.weight.zero_point, own_bias, windows, groups)
    return Filter.of(conv.Conv(windows, groups), weight.astype(np.float32), own_bias)


def _windows(
    weight: Array, stride: Integers, padding: PaddingArgument, dilation: Integers
) -> tuple[Window, ...]:
    kernel = weight.shape[2:]
    strides = arguments.integers("stride", stride, len(kernel))
    dilations = arguments.integers("dilation", dilation, len(kernel))
    return tuple(map(Window, kernel, strides, dilations, arguments.paddings(padding, len(kernel))))


def _transposed(
    windows: tuple[Window, ...], output_padding: Integers, output_size: Integers | None
) -> tuple[Window, ...]:
    axes = len(windows)
    extras = arguments.integers("output_padding", output_padding, axes)
    sizes = (None,) * axes if output_size is None else arguments.integers("output_size", output_size, axes)
    if output_size is not None and any(w.padding not in ((0, 0), "same", "same_lower") for w in windows):
        raise Error("the padding is derived from output_size, so give only one of the two as numbers")
    return tuple(
        TransposedWindow(w.kernel, w.stride, w.dilation, w.padding, output_padding=extra, wanted_size=size)
        for w, extra, size in zip(windows, extras, sizes, strict=True)
    )
