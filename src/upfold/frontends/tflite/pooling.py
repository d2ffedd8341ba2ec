"""Converters for pools, reductions, norms and resizing."""

from dataclasses import replace
from fractions import Fraction
from math import inf
from typing import Literal

from upfold.algorithms.resize_taps import Mode, Rounding
from upfold.frontends.axes import positive_axes, positive_axis
from upfold.frontends.tflite.elementwise import check_same_scale, clamped, fused_bounds
from upfold.frontends.tflite.operation import Operation
from upfold.frontends.tflite.windows import picture, sliding_windows
from upfold.ir import quantized
from upfold.ir.builder import Builder
from upfold.ir.composites import norms, shaping, statistics
from upfold.ir.dims import Dims, Size, exact_quotient
from upfold.ir.encoding import UNBOUNDED, Bounds, Quantized
from upfold.ir.ops.base import with_item
from upfold.ir.ops.pool import Pool
from upfold.ir.ops.reduce import Reduce, Statistic
from upfold.ir.ops.resize import Coordinates, Resize, ResizeAxis
from upfold.ir.values import Value
from upfold.support.errors import Error, Unsupported

_BYTES_OF_TAPS = 40  # for each output of a resize: two of `Taps`, which are compared
_LARGEST_EXACT_FACTOR = 40  # for a whole factor up to this, float32 positions pick the exact neighbours
_LEAST_NORM = 1e-6  # LiteRT's


def pool(statistic: Literal["max", "mean"], b: Builder, op: Operation) -> Value:
    x, kernel = b.to_channels_first(picture(_samples(op))), (op.options.integer(4), op.options.integer(3))
    windows = sliding_windows(op.options, kernel)
    whole = kernel == x.shape[2:] and all(w.pads(w.kernel) == (0, 0) for w in windows)
    pooling = Reduce(statistic, (2, 3)) if whole else Pool(statistic, windows)
    return b.to_channels_last(_sample(b, op, pooling, x, fused_bounds(op, 5)))


def reduction(statistic: Statistic, b: Builder, op: Operation) -> Value:
    rank = op.value(0).rank
    # LiteRT takes any axis for a scalar.
    axes = sorted({positive_axis(axis, rank) for axis in op.integers(1, "axes") if rank})
    if (op.name in ("REDUCE_ANY", "REDUCE_ALL")) != (op.output.dtype == "bool"):
        raise Unsupported(f"type {op.output.dtype}")
    if axes and op.output.eight_bit and statistic in ("mean", "max", "min"):
        y = _sample(b, op, Reduce(statistic, tuple(axes)), op.operand(0))
    else:
        narrow = op.output.eight_bit or op.output.dtype == "int16"
        needs_scale = narrow and (statistic not in ("max", "min") or op.output.quantization)  # in LiteRT
        y = statistics.reduce(b, statistic, op.real(0) if needs_scale else op.term(0), axes)
    return y if op.options.integer(0, "B") else shaping.squeeze(b, y, axes)


def softmax(b: Builder, op: Operation) -> Value:
    x, beta = op.real(0), op.options.number(0)
    if not 0 <= beta < inf:
        raise Error(f"it needs a finite beta of 0 or more, got {beta}")
    if op.output.eight_bit and op.output.encoding.zero:
        raise Error(f"its output's zero point must be the least {op.output.dtype}")
    return norms.softmax(b, x, positive_axes([-1], x.rank), beta)


def log_softmax(b: Builder, op: Operation) -> Value:
    return norms.log_softmax(b, x := op.real(0), positive_axes([-1], x.rank))


def l2_normalization(b: Builder, op: Operation) -> Value:
    if op.options.integer(0, "b"):
        raise Unsupported("a fused activation")
    return norms.lp_norm(b, x := op.real(0), positive_axes([-1], x.rank), 2, _LEAST_NORM)


def local_response_normalization(b: Builder, op: Operation) -> Value:
    x, radius = picture(op.real(0)), op.options.integer(0)
    bias, alpha, beta = map(op.options.number, (1, 2, 3))
    if radius < 0:
        raise Error(f"its radius must not be negative, got {radius}")
    size = 2 * radius + 1
    return b.to_channels_last(
        norms.local_response_norm(b, b.to_channels_first(x), size, alpha * size, beta, bias)
    )


def resize(mode: Mode, b: Builder, op: Operation) -> Value:
    x, wanted = b.to_channels_first(picture(_samples(op))), op.sizes(1, "a size", 2)
    first = 2 if mode == "linear" else 0  # two fields that are no longer used come before
    corners, centres = op.options.integer(first, "B"), op.options.integer(first + 1, "B")
    if corners and centres:
        raise Unsupported("both align_corners and half_pixel_centers")
    if tuple(wanted) == x.shape[2:] and op.tensor(0).quantization == op.output.quantization:
        return op.operand(0)
    coordinates: Coordinates = "align_corners" if corners else "half_pixel" if centres else "asymmetric"
    rounding: Rounding = "round_prefer_ceil" if corners or centres else "floor"
    resizing = Resize(mode, (None, None, *map(_resized_axis, x.shape[2:], wanted)), coordinates, rounding)
    if mode == "nearest":
        down, across = (_nearest_along(b, resizing, x.shape, axis, wanted[axis - 2]) for axis in (2, 3))
        if down.by_reciprocal or across.by_reciprocal:
            x, resizing = b.add(down, x), across
    return b.to_channels_last(_sample(b, op, resizing, x))


def _resized_axis(source: Size, size: Size) -> ResizeAxis:
    if isinstance(source, int) and isinstance(size, int) and source:
        return ResizeAxis(Fraction(size, source))
    factor = exact_quotient(size, source)
    return ResizeAxis(Fraction(factor)) if isinstance(factor, int) else ResizeAxis(size=size)


def _nearest_along(b: Builder, op: Resize, shape: Dims, axis: int, size: Size) -> Resize:
    """It takes LiteRT's neighbours. If exact positions do too, it stays fit to fold, stream and tile."""
    exact = replace(op, axes=with_item((None,) * len(shape), axis, op.axes[axis]))
    rounded = replace(exact, float32_positions=True, by_reciprocal=True)
    if not isinstance(source := shape[axis], int) or not isinstance(size, int) or not source:
        factor = exact_quotient(size, source)
        safe = op.coordinates != "align_corners" and factor in range(1, _LARGEST_EXACT_FACTOR + 1)
        return exact if safe or factor == 1 else rounded
    b.budget.compute(_BYTES_OF_TAPS * size)
    taps = [resizing.taps((source,) * len(shape), axis).first for resizing in (exact, rounded)]
    return exact if (taps[0] == taps[1]).all() else rounded


def _samples(op: Operation) -> Value:
    """The first input. Unless it has 8 bits, what it stands for."""
    return op.operand(0) if op.output.eight_bit else op.term(0)


def _sample(
    b: Builder, op: Operation, sampling: Pool | Reduce | Resize, x: Value, bounds: Bounds = UNBOUNDED
) -> Value:
    """`x` is `_samples`, perhaps transposed."""
    source = op.tensor(0)
    if op.name != "MEAN":
        check_same_scale(op, 0)
    if not (source.eight_bit and sampling.picks):
        source.require_real()
    if not source.eight_bit or (sampling.picks and not source.quantization and bounds == UNBOUNDED):
        return clamped(b, b.add(sampling, x), bounds)
    if sampling.picks:
        return quantized.move(b, sampling, [Quantized(x, source.encoding)], op.output.encoding, bounds).value
    return quantized.blend(b, sampling, Quantized(x, source.encoding), op.output.encoding, bounds).value
