"""Converters for Resize and Upsample."""

import math
from fractions import Fraction
from typing import Any, get_args

import numpy as np

from upfold.algorithms.resize_taps import Mode, Rounding
from upfold.frontends.axes import positive_axes
from upfold.frontends.onnx.call import Call
from upfold.frontends.onnx.table import Operator, primitive
from upfold.frontends.refusals import Malformed
from upfold.ir.dims import Formula
from upfold.ir.ops.resize import AspectPolicy, Coordinates, Resize, ResizeAxis
from upfold.support.errors import Unsupported


def resize_op(node: Call) -> Resize:
    mode: Mode = node.choice("mode", "nearest", get_args(Mode))
    if node.op_type == "Upsample" or node.file.opset < 11:
        scales = node.numbers("scales") if "scales" in node.attributes else _scales(node, 1)
        # Its rounding was never specified.
        if mode == "nearest" and any(not isinstance(scale, Formula) and scale < 1 for scale in scales):
            raise Unsupported("a scale below 1 before opset 11")
        return Resize(mode, tuple(map(_scaled, _by_axis(node, scales))), "asymmetric", "floor")
    coordinates: Coordinates = node.choice(
        "coordinate_transformation_mode", "half_pixel", get_args(Coordinates)
    )
    rounding: Rounding = node.choice("nearest_mode", "round_prefer_floor", get_args(Rounding))
    policy: AspectPolicy = node.choice("keep_aspect_ratio_policy", "stretch", get_args(AspectPolicy))
    node.require("antialias", 0)
    # exclude_outside changes nothing: with two taps, dropping the one outside is the same as clamping it.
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
    return Resize(mode, axes, coordinates, rounding, policy)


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
    "Resize": Operator(primitive(resize_op), _RESIZE, 4),
    "Upsample": Operator(primitive(resize_op), ("mode", "scales"), 2),
}
