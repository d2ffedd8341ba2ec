"""Converters for pools, reductions, softmax and resizing."""

from dataclasses import replace
from fractions import Fraction
from math import inf, prod

import numpy as np

from upfold.algorithms.resize_taps import resize_taps
from upfold.frontends.axes import positive_axes
from upfold.support.errors import Unsupported
from upfold.frontends.tflite.builder import Builder
from upfold.frontends.tflite.elementwise import (
    check_same_scale,
    clamped,
    fused_bounds,
    require_real,
    same_type,
)
from upfold.frontends.tflite.file import SourceOperator
from upfold.frontends.tflite.value import Value, graph_shape
from upfold.frontends.tflite.windows import picture, sliding_windows
from upfold.ir import quantized
from upfold.ir.encoding import UNBOUNDED, Bounds
from upfold.ir.expr import functions
from upfold.ir.ops.pooling import Pool, Reduce, Statistic
from upfold.ir.ops.resize import Coordinates, Mode, Resize, ResizeAxis
from upfold.support.errors import Error
from upfold.support.types import Array


def pool(statistic: Statistic, builder: Builder, operator: SourceOperator) -> Value:
    x = picture(builder.input(operator, 0))
    kernel = (operator.options.integer(4), operator.options.integer(3))
    windows = sliding_windows(operator, kernel)
    whole = kernel == x.shape[1:3] and all(w.pads(w.kernel) == (0, 0) for w in windows)
    op = Reduce(statistic, (2, 3)) if whole else Pool(statistic, windows)
    return _sample(builder, operator, op, x, statistic == "mean", fused_bounds(operator, 5))


def reduction(statistic: Statistic, builder: Builder, operator: SourceOperator) -> Value:
    x = builder.input(operator, 0)
    axes = {positive_axes([axis], x.rank)[0] for axis in builder.input(operator, 1).integers("axes")}
    if not axes:
        raise Unsupported("no axes")
    keep_axes = operator.options.integer(0, "B")
    shape = tuple(1 if a in axes else size for a, size in enumerate(x.shape) if keep_axes or a not in axes)
    # Axes of size 1 at either end make the batch and the channels spatial.
    ahead, behind = int(0 in axes), int(x.rank - 1 in axes)
    x = builder.reshape(x, (1,) * ahead + x.shape + (1,) * behind)
    op = Reduce(statistic, tuple(sorted(axis + ahead + 1 for axis in axes)))
    return builder.reshape(_sample(builder, operator, op, x, statistic == "mean"), shape)


def softmax(builder: Builder, operator: SourceOperator) -> Value:
    x = builder.input(operator, 0)
    like = same_type(builder, operator, x)
    beta, real = operator.options.number(0), Value((), np.dtype(np.float32))
    if not x.rank or not 0 <= beta < inf:
        raise Error(f"it needs an axis and a finite beta of 0 or more, got shape {x.shape} and {beta}")
    require_real(x)
    if like.eight_bit and like.encoding.zero:
        raise Error(f"its output's zero point must be the least {like.dtype}")
    rows = builder.reshape(x, (1, prod(x.shape[:-1]), x.shape[-1], 1))
    if x.eight_bit:
        rows = builder.made(quantized.dequantize(builder.draft, builder.quantized(rows)), real)
    largest = builder.emit(Reduce("max", (3,)), [rows], real)
    powers = builder.apply(lambda a, b: functions.exp((a - b) * beta), [rows, largest], real)
    mean = builder.emit(Reduce("mean", (3,)), [powers], real)
    y = builder.apply(lambda a, b: a / (b * x.shape[-1]), [powers, mean], real if like.eight_bit else like)
    if like.eight_bit:
        y = builder.made(quantized.quantize(builder.draft, y.name, like.encoding).name, like)
    return builder.reshape(y, x.shape)


def resize(mode: Mode, builder: Builder, operator: SourceOperator) -> Value:
    x, sizes = picture(builder.input(operator, 0)), builder.input(operator, 1).integers("a size", 2)
    first = 2 if mode == "linear" else 0  # two fields that are no longer used come before
    corners, centres = operator.options.integer(first, "B"), operator.options.integer(first + 1, "B")
    if corners and centres:
        raise Unsupported("both align_corners and half_pixel_centers")
    coordinates: Coordinates = "align_corners" if corners else "half_pixel" if centres else "asymmetric"
    axes = [ResizeAxis(Fraction(size, source)) for size, source in zip(sizes, x.shape[1:3], strict=True)]
    op = Resize(
        mode, (None, None, *axes), coordinates, "round_prefer_ceil" if corners or centres else "floor"
    )
    if tuple(sizes) == x.shape[1:3] and x.quantization == builder.output_type(operator).quantization:
        return x
    if mode == "linear":
        return _sample(builder, operator, op, x, True)
    builder.nearest_lines.add(sum(sizes))
    picks = [_litert_picks(op, source, size) for source, size in zip(x.shape[1:3], sizes, strict=True)]
    if not any(_differing(op, x, axis, picks[axis - 1]) for axis in (1, 2)):
        return _sample(builder, operator, op, x, False)
    check_same_scale(same_type(builder, operator, x), x)
    for axis in (1, 2):
        x = _picked(builder, op, x, axis, picks[axis - 1])
    return x


def _litert_picks(op: Resize, source: int, size: int) -> Array:
    """The inputs of a nearest resize along one axis, from positions that are rounded to float32."""
    corners = op.coordinates == "align_corners"
    ends = int(corners and size > 1)
    offset = np.float32(0.5 if op.coordinates == "half_pixel" else 0)
    positions = (np.arange(size, dtype=np.float32) + offset) * (
        np.float32(source - ends) / np.float32(size - ends)
    )
    return np.minimum((positions.astype(np.float64) + 0.5 * corners).astype(np.int64), source - 1)


def _differing(op: Resize, x: Value, axis: int, picks: Array) -> list[int]:
    """The outputs that lie on a border between two inputs, and for which LiteRT takes the other."""
    exact = resize_taps(op, graph_shape(x.shape), axis + 1).first
    return list(np.flatnonzero(exact != picks).tolist())


def _picked(builder: Builder, op: Resize, x: Value, axis: int, picks: Array) -> Value:
    """The exact resize along one axis, with LiteRT's choice spliced in where that differs."""

    def part(y: Value, start: int, stop: int) -> Value:
        return builder.crop(y, [range(start, stop) if a == axis else range(n) for a, n in enumerate(y.shape)])

    differing = _differing(op, x, axis, picks)
    builder.spliced_lines.add(len(differing))
    alone = replace(op, axes=tuple(wanted if a == axis + 1 else None for a, wanted in enumerate(op.axes)))
    exact, parts, done = builder.emit(alone, [x], x), [], 0
    for index in [*differing, len(picks)]:
        if done < index:
            parts.append(part(exact, done, index))
        if index < len(picks):
            parts.append(part(x, int(picks[index]), int(picks[index]) + 1))
        done = index + 1
    return builder.concatenate(parts, axis) if differing else exact


def _sample(
    builder: Builder,
    operator: SourceOperator,
    op: Pool | Reduce | Resize,
    x: Value,
    blends: bool,
    bounds: Bounds = UNBOUNDED,
) -> Value:
    """An operator that `blends` makes new values. The others only pick among those of `x`."""
    like = same_type(builder, operator, x)
    if operator.name != "MEAN":
        check_same_scale(like, x)
    if blends:
        require_real(x)
    if not x.eight_bit or (not blends and x.quantization is None):
        return clamped(builder, builder.emit(op, [x], like), bounds)
    if blends:
        result = quantized.blend(builder.draft, op, builder.quantized(x), like.encoding, bounds)
    else:
        result = quantized.move(builder.draft, op, [builder.quantized(x)], like.encoding, bounds)
    return builder.made(result.name, like)
