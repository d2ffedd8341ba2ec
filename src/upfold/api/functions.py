"""Each layer as one call. Recently used layers stay prepared, and changed weights are noticed."""

from numpy.typing import ArrayLike

from upfold.algorithms.resize_taps import Mode
from upfold.api.layer_cache import LayerCache
from upfold.api.layers import Conv, ConvTranspose, DepthwiseConv, Upsample
from upfold.ir.expr.activations import Activation
from upfold.ir.quantization import Quantization
from upfold.runtime.arguments import Integers, PaddingArgument, Scales
from upfold.support.types import Array, Layout, Method, Precision

_cache = LayerCache()


def conv(
    x: ArrayLike,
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
    out: Array | None = None,
) -> Array:
    """Convolution of `x` with a `weight` of shape (out, in/groups, *kernel). See `Conv`."""
    options = {
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
        "activation": activation,
        "input_quant": input_quant,
        "weight_quant": weight_quant,
        "output_quant": output_quant,
        "layout": layout,
        "method": method,
        "precision": precision,
        "device": device,
    }
    return _cache.layer_with_weights(Conv, weight, bias, options)(x, out)


def conv_transpose(
    x: ArrayLike,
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
    out: Array | None = None,
) -> Array:
    """Transposed convolution with a `weight` of shape (in, out/groups, *kernel). See `ConvTranspose`."""
    options = {
        "stride": stride,
        "padding": padding,
        "output_padding": output_padding,
        "output_size": output_size,
        "dilation": dilation,
        "groups": groups,
        "activation": activation,
        "input_quant": input_quant,
        "weight_quant": weight_quant,
        "output_quant": output_quant,
        "layout": layout,
        "method": method,
        "precision": precision,
        "device": device,
    }
    return _cache.layer_with_weights(ConvTranspose, weight, bias, options)(x, out)


def depthwise_conv(
    x: ArrayLike,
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
    out: Array | None = None,
) -> Array:
    """Convolution of each channel of `x` by itself. See `DepthwiseConv`."""
    options = {
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
        "activation": activation,
        "input_quant": input_quant,
        "weight_quant": weight_quant,
        "output_quant": output_quant,
        "layout": layout,
        "method": method,
        "precision": precision,
        "device": device,
    }
    return _cache.layer_with_weights(DepthwiseConv, weight, bias, options)(x, out)


def upsample(
    x: ArrayLike,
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
    out: Array | None = None,
) -> Array:
    """`x` with its spatial axes resized by `scale` or to `size`. See `Upsample`."""
    options = {
        "scale": scale,
        "size": size,
        "mode": mode,
        "align_corners": align_corners,
        "activation": activation,
        "input_quant": input_quant,
        "output_quant": output_quant,
        "layout": layout,
        "method": method,
        "precision": precision,
        "device": device,
    }
    return _cache.layer(Upsample, options)(x, out)
