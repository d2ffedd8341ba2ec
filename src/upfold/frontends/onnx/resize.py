"""Converters for Resize and Upsample."""

import math
from collections.abc import Collection
from dataclasses import replace
from fractions import Fraction
from typing import Any, cast, get_args

import numpy as np

from upfold.algorithms.resize_filters import ResizeFilter
from upfold.algorithms.resize_taps import Mode, Rounding
from upfold.frontends.axes import positive_axes
from upfold.frontends.onnx.call import BYTES, Call
from upfold.frontends.onnx.regions import Regions
from upfold.frontends.onnx.table import Operator
from upfold.frontends.refusals import Malformed
from upfold.frontends.unsigned import held_offset
from upfold.ir.composites.positions import iota
from upfold.ir.composites.shaping import flip
from upfold.ir.dims import Dims, Formula, Size, equal, select
from upfold.ir.expr.core import Expr, where
from upfold.ir.expr.functions import ceil, clamp, floor, nearest
from upfold.ir.ops.resize import AspectPolicy, Coordinates, Resize, ResizeAxis
from upfold.ir.values import Value, constant
from upfold.support.errors import Unsupported

_CROP = "tf_crop_and_resize"
_UNCROPPED = tuple(name for name in get_args(Coordinates) if name != _CROP)
_SLACK = 2.0**-13  # a few roundings at 255, so that a flat region is not cut to one less
_FINEST_ROI = 1 << 24  # as a denominator, it holds what float32 can tell apart near 1


def resize(b: Regions, node: Call) -> Value:
    op = resize_op(node, get_args(Coordinates))
    if node.value().dtype in BYTES and not op.picks and op.coordinates != _CROP:
        return _blend_bytes(b, op, node.value())
    x = node.value() if op.picks else node.real()
    return _crop_and_resize(b, node, op, x) if op.coordinates == _CROP else b.add(op, x)


def _blend_bytes(b: Regions, op: Resize, x: Value) -> Value:
    """As in operator-oriented models. The specification names no rounding, so it is ONNX Runtime's."""
    limits, offset = np.iinfo(x.dtype), held_offset(x.dtype)

    def stored(held: Expr) -> Expr:
        y = held - offset
        whole = nearest(y) if op.filter else where(y < 0, ceil(y - _SLACK), floor(y + _SLACK))
        return clamp(whole, limits.min, limits.max) + offset

    return b.stored_as(x.dtype, b.map(stored, b.add(op, b.unsigned(x), dtype="float32"), dtype="uint8"))


def resize_op(node: Call, supported: Collection[Coordinates] = _UNCROPPED) -> Resize:
    """A crop is left to the caller, if it says that it supports one."""
    if node.op_type == "Upsample" or node.file.opset < 11:
        mode: Mode = node.choice("mode", "nearest", get_args(Mode))
        scales = node.numbers("scales") if "scales" in node.attributes else _scales(node, 1)
        # Its rounding was never specified.
        if mode == "nearest" and any(not isinstance(scale, Formula) and scale < 1 for scale in scales):
            raise Unsupported("a scale below 1 before opset 11")
        return Resize(mode, tuple(map(_scaled, _by_axis(node, scales))), "asymmetric", "floor")
    mode, resize_filter = _blending(node)
    coordinates: Coordinates = node.choice("coordinate_transformation_mode", "half_pixel", supported)
    rounding: Rounding = node.choice("nearest_mode", "round_prefer_floor", get_args(Rounding))
    policy: AspectPolicy = node.choice("keep_aspect_ratio_policy", "stretch", get_args(AspectPolicy))
    scales = _scales(node, 2) if node.has_input(2) else []
    sizes = node.sizes(3, "sizes") if node.has_input(3) else []
    if bool(scales) == bool(sizes):
        raise Malformed(f"exactly one of scales and sizes must be given, got {scales} and {sizes}")
    if scales:
        axes = tuple(map(_scaled, _by_axis(node, scales)))
    else:  # Exporters list the batch too, which may be empty. An axis that keeps its size is left out.
        axes = tuple(
            None if new is None or (policy == "stretch" and new == old) else ResizeAxis(size=new)
            for old, new in zip(node.value().shape, _by_axis(node, sizes), strict=True)
        )
    return Resize(mode, axes, coordinates, rounding, policy, filter=resize_filter)


def _blending(node: Call) -> tuple[Mode, ResizeFilter | None]:
    mode, antialias = node.choice("mode", "nearest", (*get_args(Mode), "cubic")), node.flag("antialias")
    # With two taps, dropping the one outside is the same as clamping it.
    if mode == "nearest" or (mode == "linear" and not antialias):
        return cast(Mode, mode), None
    if not math.isfinite(a := node.number("cubic_coeff_a", -0.75)):
        raise Malformed(f"cubic_coeff_a must be finite, got {a}")
    return "linear", ResizeFilter(a if mode == "cubic" else None, antialias, node.flag("exclude_outside"))


def _crop_and_resize(b: Regions, node: Call, op: Resize, x: Value) -> Value:
    """Kernels go forwards, so a region that runs backwards is turned round afterwards."""
    roi, fill = node.floats(1, "roi").ravel(), node.number("extrapolation_value", 0.0)
    if len(roi) % 2 or not (np.abs(roi) < 1000).all():
        raise Malformed(f"roi must have starts and ends of ordinary size, got {roi.tolist()}")
    regions = _by_axis(node, [tuple(map(_share, pair)) for pair in roi.reshape(2, -1).T.tolist()])
    regions = [region or (0, 1) for region in regions]
    ((_, shape),) = replace(op, coordinates="asymmetric").infer(b.require, x)
    axes = [
        None if region == (0, 1) and new == old else _cropped(wanted, old, new, *sorted(region))
        for wanted, old, new, region in zip(op.axes, x.shape, shape, regions, strict=True)
    ]
    if x.is_integer and not fill.is_integer():
        raise Malformed(f"extrapolation_value={fill} does not fit the type {x.dtype}")
    y = b.add(replace(op, axes=tuple(axes), aspect_policy="stretch"), x)
    for axis, (wanted, (start, end)) in enumerate(zip(axes, regions, strict=True)):
        if wanted and wanted.positions and not 0 <= min(start, end) <= max(start, end) <= 1:
            y = _extrapolated(
                b, y, axis, wanted.positions, x.shape[axis], int(fill) if x.is_integer else fill
            )
        if start > end:
            y = flip(b, y, [axis])
    return y


def _share(value: float) -> Fraction:
    meant = _meant(value)
    return meant if isinstance(meant, Fraction) else Fraction(round(meant * _FINEST_ROI), _FINEST_ROI)


def _cropped(
    wanted: ResizeAxis | None, source: Size, size: Size, start: Fraction, end: Fraction
) -> ResizeAxis:
    """The outputs span the region from end to end, and a lone one lies in its middle."""
    unit = math.lcm(start.denominator, end.denominator)
    first, last, lone = int(start * unit) * (source - 1), int(end * unit) * (source - 1), equal(size, 1)
    positions = last - first, select(lone, first + last, first * (size - 1)), unit * select(lone, 2, size - 1)
    return replace(wanted if wanted and wanted.scale else ResizeAxis(size=size), positions=positions)


def _extrapolated(b: Regions, y: Value, axis: int, positions: Dims, source: Size, fill: float) -> Value:
    step, start, denominator = positions
    terms = (constant(n, "int64") for n in (step, start, (source - 1) * denominator))

    def is_inside(index: Expr, step: Expr, start: Expr, end: Expr) -> Expr:
        return ((position := index * step + start) >= 0) & (position <= end)

    inside = b.map(is_inside, iota(b, y.shape[axis], axis, y.rank), *terms)
    return b.map(lambda y, inside: where(inside, y, fill), y, inside, dtype=y.dtype)


def _scales(node: Call, index: int) -> list[Any]:
    node.known(index, "scales")
    return list(node.real(index).array.ravel().tolist())


def _by_axis(node: Call, wanted: list[Any]) -> list[Any]:
    rank = node.value().rank
    axes = positive_axes(node.integers("axes"), rank) if "axes" in node.attributes else range(rank)
    if len(wanted) != len(axes):
        raise Malformed(f"scales or sizes must have {len(axes)} values, got {len(wanted)}")
    return list(map(dict(zip(axes, wanted, strict=True)).get, range(rank)))


def _scaled(scale: float | Formula | None) -> ResizeAxis | None:
    if scale is None or scale == 1:
        return None
    return ResizeAxis(Formula(_meant, (scale,), False) if isinstance(scale, Formula) else _meant(scale))


def _meant(scale: float) -> float | Fraction:
    """float32 holds 0.7 as 0.69999999. Read as the 7/10 that was meant, it takes 10 inputs to 7, not 6."""
    simple = Fraction(scale).limit_denominator(1000) if math.isfinite(scale) else scale
    return simple if simple != scale and np.float32(float(simple)) == scale else scale


_RESIZE = (
    *("antialias", "axes", "coordinate_transformation_mode", "cubic_coeff_a", "exclude_outside"),
    *("extrapolation_value", "keep_aspect_ratio_policy", "mode", "nearest_mode"),
)

OPERATORS = {
    "Resize": Operator(resize, _RESIZE, 4),
    "Upsample": Operator(resize, ("mode", "scales"), 2),
}
