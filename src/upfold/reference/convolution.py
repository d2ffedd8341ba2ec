"""Convolutions, one kernel position at a time."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from upfold.reference.common import Numbers, activate, each_axis, per_channel, read_input, write_output
from upfold.reference.quantized import Steps, is_8_bit, requantize
from upfold.support.errors import Error


@np.errstate(all="ignore")
def conv(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    activation: Any = None,
    input_quant: Any = None,
    weight_quant: Any = None,
    output_quant: Any = None,
    layout: str = "channels_first",
    method: str = "auto",
    precision: str = "float32",
    device: str = "cpu",
) -> Numbers:
    """Surrounds the input with zeros, then sums the weighted inputs under each window."""
    arithmetic = _Arithmetic(x, weight, input_quant, weight_quant, output_quant)
    x, weight = arithmetic.operands(read_input(x, layout), weight, transposed_groups=None)
    _check_fit(x, weight, weight.shape[1] * groups)
    kernel, strides, dilations, spans = _geometry(weight, stride, dilation)
    shortfalls = [
        max((math.ceil(n / s) - 1) * s + span - n, 0)
        for n, s, span in zip(x.shape[2:], strides, spans, strict=True)
    ]
    padded = np.pad(x, [(0, 0), (0, 0), *_sides(padding, shortfalls)])
    sizes = [(n - span) // s + 1 for n, s, span in zip(padded.shape[2:], strides, spans, strict=True)]
    if min(sizes) < 1:
        raise Error(f"the padded input {padded.shape[2:]} is smaller than the kernel's span {spans}")

    y = np.zeros((len(x), len(weight), *sizes), x.dtype)
    for source, taps, target in zip(
        np.split(padded, groups, 1), np.split(weight, groups), np.split(y, groups, 1), strict=True
    ):
        for tap in np.ndindex(*kernel):
            window = source[_positions(tap, sizes, strides, dilations)]
            target += np.einsum("ni...,oi->no...", window, taps[..., *tap])
    return write_output(arithmetic.finish(y, bias, activation), layout)


def depthwise_conv(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    groups: int | None = None,
    layout: str = "channels_first",
    **options: Any,
) -> Numbers:
    """`conv` with one group for each input channel."""
    return conv(x, weight, bias, groups=groups or read_input(x, layout).shape[1], layout=layout, **options)


@np.errstate(all="ignore")
def conv_transpose(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    output_size: Any = None,
    dilation: Any = 1,
    groups: int = 1,
    activation: Any = None,
    input_quant: Any = None,
    weight_quant: Any = None,
    output_quant: Any = None,
    layout: str = "channels_first",
    method: str = "auto",
    precision: str = "float32",
    device: str = "cpu",
) -> Numbers:
    """Scatters each input, times the kernel, onto a canvas, then cuts the output from the canvas."""
    arithmetic = _Arithmetic(x, weight, input_quant, weight_quant, output_quant)
    x, weight = arithmetic.operands(read_input(x, layout), weight, transposed_groups=groups)
    _check_fit(x, weight, len(weight))
    kernel, strides, dilations, spans = _geometry(weight, stride, dilation)
    inputs = np.array(x.shape[2:])
    full = (inputs - 1) * strides + spans + each_axis(output_padding, len(kernel))
    if output_size is None and not _is_same(padding):
        crops = np.array(_sides(padding, [0] * len(kernel)))
        starts, sizes = crops[:, 0], full - crops.sum(axis=1)
    else:
        sizes = inputs * strides if output_size is None else np.array(each_axis(output_size, len(kernel)))
        excess = np.maximum(full - sizes, 0).tolist()
        starts = np.array(_sides(padding if _is_same(padding) else "same_lower", excess))[:, 0]
    if min(sizes) < 1:
        raise Error(f"padding {padding!r} leaves no output of a canvas of size {full.tolist()}")

    canvas = np.zeros((len(x), weight.shape[1] * groups, *np.maximum(full, sizes)), x.dtype)
    for source, taps, target in zip(
        np.split(x, groups, 1), np.split(weight, groups), np.split(canvas, groups, 1), strict=True
    ):
        for tap in np.ndindex(*kernel):
            products = np.einsum("ni...,io->no...", source, taps[..., *tap])
            target[_positions(tap, inputs.tolist(), strides, dilations)] += products
    kept: tuple[Any, ...] = (..., *map(slice, starts, starts + sizes))
    return write_output(arithmetic.finish(canvas[kept], bias, activation), layout)


class _Arithmetic:
    """float64, or for an 8-bit layer int64 on values less their zero points."""

    def __init__(self, x: ArrayLike, weight: ArrayLike, *quantizations: Any) -> None:
        given = [quantization is not None for quantization in quantizations]
        if not all(given) and (any(given) or is_8_bit(x) or is_8_bit(weight)):
            raise Error("an 8-bit layer needs input_quant, weight_quant and output_quant")
        self._steps = list(map(Steps.of, (x, weight, x), quantizations)) if all(given) else None

    def operands(
        self, x: Numbers, weight: ArrayLike, transposed_groups: int | None
    ) -> tuple[Numbers, Numbers]:
        if self._steps is None:
            return x.astype(np.float64), np.asarray(weight, np.float64)
        centred = np.array(weight, np.int64)
        if transposed_groups is None:
            filters = list(centred)
        else:
            filters = [
                taps for group in np.split(centred, transposed_groups) for taps in group.swapaxes(0, 1)
            ]
        for taps, zero in zip(filters, np.broadcast_to(self._steps[1].zero, len(filters)), strict=True):
            taps -= zero
        return x.astype(np.int64) - self._steps[0].zero, centred

    def finish(self, sums: Numbers, bias: ArrayLike | None, activation: Any) -> Numbers:
        if bias is not None:
            sums = sums + per_channel(np.asarray(bias, sums.dtype), sums)
        if self._steps is None:
            return activate(sums, activation)
        return self._steps[2].activate(requantize(sums, *self._steps), activation)


def _check_fit(x: Numbers, weight: Numbers, channels: int) -> None:
    if x.ndim != weight.ndim or x.shape[1] != channels:
        raise Error(
            f"the weight expects {weight.ndim} axes and {channels} channels, got {x.ndim} and {x.shape[1]}"
        )


def _geometry(weight: Numbers, stride: Any, dilation: Any) -> tuple[list[int], ...]:
    """For each axis: the kernel's size, the stride, the dilation, and how far the kernel reaches."""
    kernel = list(weight.shape[2:])
    dilations = each_axis(dilation, len(kernel))
    spans = [d * (k - 1) + 1 for k, d in zip(kernel, dilations, strict=True)]
    return kernel, each_axis(stride, len(kernel)), dilations, spans


def _is_same(padding: Any) -> bool:
    return isinstance(padding, str) and padding != "valid"


def _sides(padding: Any, totals: list[int]) -> list[tuple[int, ...]]:
    """(before, after) for each axis. The two "same" rules share out `totals`."""
    if not isinstance(padding, str):
        return [tuple(each_axis(sides, 2)) for sides in each_axis(padding, len(totals))]
    if padding == "valid":
        return [(0, 0) for _ in totals]
    if padding == "same":
        return [(math.floor(total / 2), math.ceil(total / 2)) for total in totals]
    if padding == "same_lower":
        return [(math.ceil(total / 2), math.floor(total / 2)) for total in totals]
    raise Error(f"padding must be numbers, 'valid', 'same' or 'same_lower', got {padding!r}")


def _positions(
    tap: tuple[int, ...], counts: list[int], strides: list[int], dilations: list[int]
) -> tuple[Any, ...]:
    """An index of the positions that one kernel tap touches as the kernel moves `counts` times."""
    axes = zip(tap, counts, strides, dilations, strict=True)
    return (..., *(slice(t * d, t * d + (count - 1) * s + 1, s) for t, count, s, d in axes))
