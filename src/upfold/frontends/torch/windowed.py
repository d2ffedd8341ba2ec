"""Converters for convolutions, matrix products and pools."""

from math import prod
from typing import Any, Literal

from torch.fx import Node

from upfold.frontends.torch.arguments import Ints, per_axis
from upfold.frontends.torch.traced import fixed, traced_shape
from upfold.ir.builder import Builder
from upfold.ir.composites import products, statistics
from upfold.ir.dims import Dims
from upfold.ir.ops.conv import Conv, Filter
from upfold.ir.ops.pool import Pool
from upfold.ir.ops.window import TransposedWindow, Window
from upfold.ir.values import Value, constant
from upfold.support.errors import Unsupported
from upfold.support.types import Array

# With few rows a product waits for its weights, and watching them would double that. The limit leaves room
# for a squeeze-and-excitation gate.
_FEW_ROWS, _MOST_IDLE_WEIGHTS = 32, 1 << 19
# Attention gains from keeping its scores in the cache. Wider products of two tensors gain nothing.
_WIDEST_HEAD = 128


def convolution(
    b: Builder,
    input: Value,
    weight: Array,
    bias: Array | None = None,
    stride: Ints = (1,),
    padding: Ints | str = (0,),
    dilation: Ints = (1,),
    groups: int = 1,
) -> Value:
    amounts = (0,) if isinstance(padding, str) else padding
    windows = _windows(weight.ndim - 2, weight.shape[2:], stride, amounts, dilation)
    if padding == "same":
        windows = tuple(Window(w.kernel, 1, w.dilation, ((w.span - 1) // 2, w.span // 2)) for w in windows)
    return b.conv(input, Filter.of(Conv(windows, groups), weight, bias))


def transposed_convolution(
    b: Builder,
    input: Value,
    weight: Array,
    bias: Array | None = None,
    stride: Ints = (1,),
    padding: Ints = (0,),
    output_padding: Ints = (0,),
    groups: int = 1,
    dilation: Ints = (1,),
) -> Value:
    settings = (per_axis(given, weight.ndim - 2) for given in (stride, dilation, padding, output_padding))
    axes = zip(weight.shape[2:], *settings, strict=True)
    windows = tuple(TransposedWindow(k, s, d, (p, p), output_padding=extra) for k, s, d, p, extra in axes)
    return b.conv(input, Filter.of(Conv(windows, groups), weight, bias))


def linear(b: Builder, input: Value, weight: Array, bias: Array | None = None, *, node: Node) -> Value:
    if weight.size > _MOST_IDLE_WEIGHTS and prod(traced_shape(node)[:-1]) < _FEW_ROWS:
        raise Unsupported("many weights for few rows")
    return products.matmul(b, input, constant(weight.T), bias)


def matmul(b: Builder, input: Value, other: Value, *, node: Node) -> Value:
    sides = [size for operand in node.all_input_nodes for size in traced_shape(operand)[-2:]]
    if min(input.rank, other.rank) < 2 or not _FEW_ROWS <= min(sides) <= _WIDEST_HEAD:
        raise Unsupported("sizes at which PyTorch's product is faster")
    return products.matmul(b, input, other)


def max_pool(
    rank: int,
    b: Builder,
    input: Value,
    kernel_size: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    dilation: Ints = (1,),
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Value:
    windows = _windows(rank, kernel_size, stride or kernel_size, padding, dilation, ceil_mode)
    return b.add(Pool("max", windows), input)


def average_pool(
    rank: int,
    b: Builder,
    input: Value,
    kernel_size: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Value:
    if divisor_override is not None:
        raise Unsupported("a divisor of its own")
    windows = _windows(rank, kernel_size, stride or kernel_size, padding, (1,), ceil_mode)
    return b.add(Pool("mean", windows, count_include_pad), input)


def adaptive_pool(
    statistic: Literal["max", "mean"],
    b: Builder,
    input: Value,
    output_size: Any,
    return_indices: bool = False,
    *,
    result: Dims,
) -> Value:
    if all(size == 1 for size in result[2:]):
        return statistics.reduce(b, statistic, input, range(2, input.rank))
    axes = [(fixed(old), fixed(new)) for old, new in zip(input.shape[2:], result[2:], strict=True)]
    if any(old % new for old, new in axes):
        raise Unsupported("windows of different sizes")
    return b.add(Pool(statistic, tuple(Window(old // new, old // new) for old, new in axes)), input)


def _windows(
    rank: int, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool = False
) -> tuple[Window, ...]:
    axes = zip(*(per_axis(given, rank) for given in (kernel, stride, dilation, padding)), strict=True)
    return tuple(Window(k, s, d, (p, p), ceil_mode) for k, s, d, p in axes)
