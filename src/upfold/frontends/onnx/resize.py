"""Converters for Resize and Upsample."""

from fractions import Fraction
from typing import TypeVar, get_args

import numpy as np

from upfold.frontends.axes import positive_axes
from upfold.frontends.onnx.builder import Builder
from upfold.frontends.onnx.source_node import SourceNode
from upfold.frontends.refusals import Malformed
from upfold.support.errors import Unsupported
from upfold.ir.ops.resize import AspectPolicy, Coordinates, Mode, Resize, ResizeAxis, Rounding

T = TypeVar("T")


def resize(builder: Builder, node: SourceNode) -> None:
    builder.emit(node, resize_op(builder, node), [node.input(0)])


def resize_op(builder: Builder, node: SourceNode) -> Resize:
    if node.op_type == "Upsample" or builder.opset < 11:
        return _upsample_op(builder, node)
    mode: Mode = node.choice("mode", "nearest", get_args(Mode))
    coordinates: Coordinates = node.choice(
        "coordinate_transformation_mode", "half_pixel", get_args(Coordinates)
    )
    rounding: Rounding = node.choice("nearest_mode", "round_prefer_floor", get_args(Rounding))
    policy: AspectPolicy = node.choice("keep_aspect_ratio_policy", "stretch", get_args(AspectPolicy))
    node.require("antialias", 0)
    # exclude_outside changes nothing: with two taps, dropping the one outside is the same as clamping it.
    scales = builder.floats(node, 2, "scales").ravel().tolist() if node.has_input(2) else []
    sizes = builder.integers(node, 3, "sizes") or []
    if bool(scales) == bool(sizes):
        raise Malformed(f"exactly one of scales and sizes must be given, got {scales} and {sizes}")
    if scales:
        axes = tuple(map(_scaled, _by_axis(builder, node, scales)))
    else:
        wanted = _by_axis(builder, node, sizes)
        # Exporters list the batch too, which may be empty. An axis that keeps its size is left out.
        shape = builder.static_shapes.get(builder.tensor(node.input(0))) if policy == "stretch" else None
        axes = tuple(
            None if size is None or (shape and shape[axis] == size) else ResizeAxis(size=size)
            for axis, size in enumerate(wanted)
        )
    return Resize(mode, axes, coordinates, rounding, policy)


def _upsample_op(builder: Builder, node: SourceNode) -> Resize:
    mode: Mode = node.choice("mode", "nearest", get_args(Mode))
    if "scales" in node.attributes:
        scales = node.numbers("scales")
    else:
        scales = builder.floats(node, 1, "scales").ravel().tolist()
    if mode == "nearest" and any(scale < 1 for scale in scales):
        raise Unsupported("a scale below 1 before opset 11")  # its rounding was never specified
    axes = tuple(map(_scaled, _by_axis(builder, node, scales)))
    return Resize(mode, axes, "asymmetric", "floor")


def _by_axis(builder: Builder, node: SourceNode, wanted: list[T]) -> tuple[T | None, ...]:
    rank = builder.rank(node.input(0))
    axes = positive_axes(node.integers("axes"), rank) if "axes" in node.attributes else range(rank)
    if len(wanted) != len(axes):
        raise Malformed(f"scales or sizes must have {len(axes)} values, got {len(wanted)}")
    return tuple(map(dict(zip(axes, wanted, strict=True)).get, range(rank)))


def _scaled(scale: float | None) -> ResizeAxis | None:
    """float32 holds 0.7 as 0.69999999. Read as the 7/10 that was meant, it takes 10 inputs to 7, not 6."""
    if scale is None or scale == 1:
        return None
    as_stored = ResizeAxis(scale=scale)
    simple = Fraction(scale).limit_denominator(1000)
    return ResizeAxis(scale=simple) if simple != scale and np.float32(float(simple)) == scale else as_stored
