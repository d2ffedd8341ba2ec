"""Converters for convolutions, small linear layers, pools and means."""

from math import prod
from typing import Any

from torch.fx import Node

from upfold.frontends.axes import positive_axes
from upfold.support.errors import Unsupported
from upfold.frontends.torch.builder import Builder
from upfold.frontends.torch.traced import example, fixed, per_axis, sizes, traced_shape
from upfold.ir.ops.convolution import Convolution
from upfold.ir.ops.movement import UnitAxes
from upfold.ir.ops.pooling import Pool, Reduce, Statistic
from upfold.ir.ops.window import TransposedWindow, Window

# Enough for a squeeze-and-excitation gate. Watching more weights costs more than PyTorch's own product.
_MOST_LINEAR_WEIGHTS = 1 << 19


def convolution(
    builder: Builder,
    node: Node,
    input: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> str:
    kernel = traced_shape(weight)[2:]
    strides, dilations = per_axis(stride, len(kernel)), per_axis(dilation, len(kernel))
    if padding == "same":
        pads = [Window(k, 1, d, "same").pads(1) for k, d in zip(kernel, dilations, strict=True)]
    else:
        pads = _both_sides(0 if padding == "valid" else padding, len(kernel))
    windows = tuple(map(Window, kernel, strides, dilations, pads))
    return _convolve(builder, input, weight, bias, windows, groups)


def transposed_convolution(
    builder: Builder,
    node: Node,
    input: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> str:
    kernel = traced_shape(weight)[2:]
    strides, dilations, extras = (
        per_axis(given, len(kernel)) for given in (stride, dilation, output_padding)
    )
    axes = zip(kernel, strides, dilations, _both_sides(padding, len(kernel)), extras, strict=True)
    windows = tuple(TransposedWindow(k, s, d, pads, output_padding=extra) for k, s, d, pads, extra in axes)
    return _convolve(builder, input, weight, bias, windows, groups)


def linear(builder: Builder, node: Node, input: Node, weight: Node, bias: Node | None = None) -> str:
    shape = traced_shape(weight)
    if example(input).ndim != 2 or len(shape) != 2 or prod(shape) > _MOST_LINEAR_WEIGHTS:
        raise Unsupported("more than a small matrix of features")
    offsets = None if bias is None else builder.constant(bias)
    op = Convolution(builder.constant(weight)[..., None], offsets, (Window(1),))
    column = builder.append(UnitAxes((0, 1, None)), [builder.tensor(input)])
    return builder.append(UnitAxes((0, 1)), [builder.append(op, [column])])


def max_pool(
    rank: int,
    builder: Builder,
    node: Node,
    input: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> str:
    windows = _pool_windows(rank, kernel_size, stride, padding, dilation, ceil_mode)
    return builder.append(Pool("max", windows), [builder.tensor(input)])


def average_pool(
    rank: int,
    builder: Builder,
    node: Node,
    input: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> str:
    if divisor_override is not None:
        raise Unsupported("a divisor of its own")
    windows = _pool_windows(rank, kernel_size, stride, padding, 1, ceil_mode)
    return builder.append(Pool("mean", windows, count_include_pad), [builder.tensor(input)])


def adaptive_pool(
    statistic: Statistic,
    builder: Builder,
    node: Node,
    input: Node,
    output_size: Any,
    return_indices: bool = False,
) -> str:
    before, after = sizes(input)[2:], sizes(node)[2:]
    if all(size == 1 for size in after):
        return reduction(statistic, builder, node, input, list(range(2, len(after) + 2)), keepdim=True)
    if any(fixed(old) % fixed(new) for old, new in zip(before, after, strict=True)):
        raise Unsupported("windows of different sizes")
    windows = tuple(Window(old // new, old // new) for old, new in zip(before, after, strict=True))
    return builder.append(Pool(statistic, windows), [builder.tensor(input)])


def reduction(
    statistic: Statistic, builder: Builder, node: Node, input: Node, dim: Any, keepdim: bool = False
) -> str:
    rank = example(input).ndim
    axes = sorted(positive_axes(per_axis(dim, 1), rank))
    if min(axes, default=0) < 2:
        raise Unsupported("axes that are not spatial")
    reduced = builder.append(Reduce(statistic, tuple(axes)), [builder.tensor(input)])
    kept = tuple(axis for axis in range(rank) if axis not in axes)
    return reduced if keepdim else builder.append(UnitAxes(kept), [reduced])


def _convolve(
    builder: Builder, input: Node, weight: Node, bias: Node | None, windows: tuple[Window, ...], groups: Any
) -> str:
    offsets = None if bias is None else builder.constant(bias)
    op = Convolution(builder.constant(weight), offsets, windows, fixed(groups))
    return builder.append(op, [builder.tensor(input)])


def _pool_windows(
    rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> tuple[Window, ...]:
    kernels, strides, dilations = (per_axis(given, rank) for given in (kernel, stride or kernel, dilation))
    return tuple(map(Window, kernels, strides, dilations, _both_sides(padding, rank), [ceil_mode] * rank))


def _both_sides(padding: Any, rank: int) -> list[tuple[int, int]]:
    return [(amount, amount) for amount in per_axis(padding, rank)]
