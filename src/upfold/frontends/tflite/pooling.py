"""Converters for pools, reductions, softmax and resizing."""

from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from math import inf
from typing import Literal

from upfold.algorithms.resize_taps import Mode, Rounding
from upfold.frontends.axes import positive_axes
from upfold.frontends.tflite.elementwise import check_same_scale, clamped, fused_bounds
from upfold.frontends.tflite.operation import Operation, sizes
from upfold.frontends.tflite.windows import picture, sliding_windows
from upfold.ir import quantized
from upfold.ir.builder import Builder
from upfold.ir.composites import norms, shaping, statistics
from upfold.ir.encoding import UNBOUNDED, Bounds, Quantized
from upfold.ir.ops.base import with_item
from upfold.ir.ops.pool import Pool
from upfold.ir.ops.reduce import Reduce, Statistic
from upfold.ir.ops.resize import Coordinates, Resize, ResizeAxis
from upfold.ir.values import Value
from upfold.support.errors import Error, Unsupported
from upfold.support.types import Shape

_BYTES_OF_TAPS = 40  # for each output of a resize: two of `Taps`, which are compared


def pool(statistic: Literal["max", "mean"], b: Builder, op: Operation) -> Value:
    x, kernel = b.to_channels_first(picture(op.operand(0))), (op.options.integer(4), op.options.integer(3))
    windows = sliding_windows(op.options, kernel)
    whole = kernel == x.shape[2:] and all(w.pads(w.kernel) == (0, 0) for w in windows)
    pooling = Reduce(statistic, (2, 3)) if whole else Pool(statistic, windows)
    return b.to_channels_last(_sample(b, op, pooling, x, fused_bounds(op, 5)))


def reduction(statistic: Statistic, b: Builder, op: Operation) -> Value:
    x = op.operand(0)
    axes = sorted({positive_axes([axis], x.rank)[0] for axis in op.integers(1, "axes")})
    if not axes:
        raise Unsupported("no axes")
    if statistic == "sum":
        y = _on_reals(b, op, lambda x: statistics.reduce(b, "sum", x, axes))
    else:
        y = _sample(b, op, Reduce(statistic, tuple(axes)), x)
    return y if op.options.integer(0, "B") else shaping.squeeze(b, y, axes)


def softmax(b: Builder, op: Operation) -> Value:
    shape, beta = op.operand(0).shape, op.options.number(0)
    if not shape or not 0 <= beta < inf:
        raise Error(f"it needs an axis and a finite beta of 0 or more, got shape {shape} and {beta}")
    if op.output.eight_bit and op.output.encoding.zero:
        raise Error(f"its output's zero point must be the least {op.output.dtype}")
    return _on_reals(b, op, lambda x: norms.softmax(b, x, [x.rank - 1], beta))


def resize(mode: Mode, b: Builder, op: Operation) -> Value:
    x, wanted = b.to_channels_first(picture(op.operand(0))), op.integers(1, "a size", 2)
    first = 2 if mode == "linear" else 0  # two fields that are no longer used come before
    corners, centres = op.options.integer(first, "B"), op.options.integer(first + 1, "B")
    if corners and centres:
        raise Unsupported("both align_corners and half_pixel_centers")
    if tuple(wanted) == x.shape[2:] and op.tensor(0).quantization == op.output.quantization:
        return op.operand(0)
    coordinates: Coordinates = "align_corners" if corners else "half_pixel" if centres else "asymmetric"
    rounding: Rounding = "round_prefer_ceil" if corners or centres else "floor"
    axes = [ResizeAxis(Fraction(size, source)) for size, source in zip(wanted, sizes(x)[2:], strict=True)]
    resizing = Resize(mode, (None, None, *axes), coordinates, rounding)
    if mode == "nearest":
        b.budget.compute(_BYTES_OF_TAPS * sum(wanted))
        down, across = (_nearest_along(resizing, sizes(x), axis) for axis in (2, 3))
        if down.by_reciprocal or across.by_reciprocal:
            x, resizing = b.add(down, x), across
    return b.to_channels_last(_sample(b, op, resizing, x))


def _nearest_along(op: Resize, shape: Shape, axis: int) -> Resize:
    """It takes LiteRT's neighbours. If exact positions do too, it stays fit to fold, stream and tile."""
    exact = replace(op, axes=with_item((None,) * len(shape), axis, op.axes[axis]))
    rounded = replace(exact, float32_positions=True, by_reciprocal=True)
    return exact if (exact.taps(shape, axis).first == rounded.taps(shape, axis).first).all() else rounded


def _on_reals(b: Builder, op: Operation, function: Callable[[Value], Value]) -> Value:
    """8-bit values go through float32."""
    op.require_real(0)
    if not op.output.eight_bit:
        return function(op.operand(0))
    return quantized.quantize(b, function(quantized.dequantize(b, op.quantized(0))), op.output.encoding).value


def _sample(
    b: Builder, op: Operation, sampling: Pool | Reduce | Resize, x: Value, bounds: Bounds = UNBOUNDED
) -> Value:
    """`x` is the first input, perhaps transposed."""
    source = op.tensor(0)
    if op.name != "MEAN":
        check_same_scale(op, 0)
    if not sampling.picks:
        op.require_real(0)
    if not source.eight_bit or (sampling.picks and not source.quantization and bounds == UNBOUNDED):
        return clamped(b, b.add(sampling, x), bounds)
    if sampling.picks:
        return quantized.move(b, sampling, [Quantized(x, source.encoding)], op.output.encoding, bounds).value
    return quantized.blend(b, sampling, Quantized(x, source.encoding), op.output.encoding, bounds).value
