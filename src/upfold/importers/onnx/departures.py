"""Where ONNX Runtime departs from the specification.

These converters serve the stand-in for its session. Each gives ONNX Runtime's answer, or refuses the node
where that answer depends on its version or on a size that is not known yet.
"""

from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from functools import partial
from math import floor

import numpy as np

from upfold.importers.onnx.builder import Builder
from upfold.importers.onnx.gain import CONVOLUTIONS
from upfold.importers.onnx.operators import OPERATORS
from upfold.importers.onnx.resize import resize_op
from upfold.importers.onnx.source_node import SourceNode
from upfold.importers.onnx.windowed import check_input_rank, kernel_windows, pool_op
from upfold.importers.refusals import Unsupported
from upfold.ops.base import Op, Shape
from upfold.ops.movement import Pad
from upfold.ops.pooling import Pool, Statistic
from upfold.ops.resize import Resize, ResizeAxis
from upfold.ops.window import TransposedWindow, Window

# Scales in such steps give the same sizes and ties in float32 as in exact arithmetic.
_FINEST_STEP = 32


def _own_way(what: str) -> Unsupported:
    return Unsupported(f"{what}, which ONNX Runtime treats in its own way")


def _resize(builder: Builder, node: SourceNode) -> None:
    op, x = resize_op(builder, node), node.input(0)
    if op.aspect_policy != "stretch":
        raise _own_way("keep_aspect_ratio_policy")
    if node.integer("exclude_outside", 0):
        raise _own_way("exclude_outside")
    axes = [
        _resized_axis(op, wanted, builder.known_size(x, axis), axis) for axis, wanted in enumerate(op.axes)
    ]
    builder.emit(node, replace(op, axes=tuple(axes), float32_positions=True), [x])


def _resized_axis(op: Resize, wanted: ResizeAxis | None, source: int | None, axis: int) -> ResizeAxis | None:
    if wanted is None or (source and wanted.size == source):
        return None
    if op.mode == "linear" and (axis < 2 or op.coordinates == "tf_half_pixel_for_nn"):
        raise _own_way("a linear resize that shifts or blends the batch or the channels")
    scale = None
    if wanted.scale:
        scale = Fraction(float(np.float32(float(wanted.scale))))  # as stored, not as meant
        wanted = ResizeAxis(scale=float(scale))
    elif source and wanted.size:
        scale = Fraction(wanted.size, source)
    is_simple = scale is not None and _FINEST_STEP % scale.denominator == 0
    # The size is a product in float32 in some versions, and in float64 in others.
    is_sure = (
        source and wanted.scale and floor(np.float32(source * wanted.scale)) == floor(source * wanted.scale)
    )
    if wanted.scale and not (is_simple or is_sure):
        raise _own_way("a size that depends on the rounding of its scale")
    if op.coordinates == "half_pixel_symmetric" and scale not in (2, 4, 8, 16):
        raise _own_way("half_pixel_symmetric and a scale that is no power of two")
    # Its later versions take what is nearly a tie for one.
    if op.mode == "nearest" and op.rounding.startswith("round") and not is_simple:
        raise _own_way("positions that may be near a tie")
    return wanted


def _convolution(builder: Builder, node: SourceNode) -> None:
    weight = builder.constant(node, CONVOLUTIONS[node.op_type], "weights", bulk=True)
    check_input_rank(builder, node, windows := kernel_windows(node, weight))
    for axis, window in enumerate(windows, 2):
        size = builder.known_size(node.input(0), axis)
        if not isinstance(window, TransposedWindow):
            _check_same_padding(window, size, most_unread=1)
        elif window.wanted_size:
            if not size or min(window.pads(size)) < 0 or sum(window.pads(size)) >= window.span:
                raise _own_way("an output_shape that may not suit its input")
        elif isinstance(window.padding, str) and window.span + window.output_padding < window.stride:
            raise _own_way("automatic padding and a stride longer than the kernel")
    OPERATORS[node.op_type].convert(builder, node)


def _pool(statistic: Statistic, builder: Builder, node: SourceNode) -> None:
    op = pool_op(statistic, builder, node)
    for axis, window in enumerate(op.windows, 2):
        _check_same_padding(window, builder.known_size(node.input(0), axis), most_unread=0)
    # Its versions differ in what they count of a window that overhangs, or of uneven padding.
    paddings = {window.padding for window in op.windows}
    is_even = len(paddings) == 1 and all(isinstance(pair, tuple) and pair[0] == pair[1] for pair in paddings)
    if op.count_padding and (node.flag("ceil_mode") or not is_even):
        raise _own_way("count_include_pad and ceil_mode or uneven padding")
    # It rounds up with auto_pad="VALID" too.
    windows = [replace(w, ceil_mode=node.flag("ceil_mode")) if w.padding == (0, 0) else w for w in op.windows]
    builder.emit(node, replace(op, windows=tuple(windows)), [node.input(0)])


def _check_same_padding(window: Window, size: int | None, most_unread: int) -> None:
    """Where the last window ends more than `most_unread` short of the input's end, it crops or fails."""
    if isinstance(window.padding, str):
        if window.dilation > 1:
            raise _own_way("automatic padding and dilations")
        if ((size - 1) % window.stride + 1 if size else window.stride) - window.span > most_unread:
            raise _own_way("automatic padding and a stride longer than the kernel")


LIKE_ONNXRUNTIME: dict[str, Callable[[Builder, SourceNode], None]] = {
    "AveragePool": partial(_pool, "mean"),
    "MaxPool": partial(_pool, "max"),
    **dict.fromkeys(CONVOLUTIONS, _convolution),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
}


def departs_at_some_sizes(op: Op) -> bool:
    if isinstance(op, Resize):
        return any(axis and axis.scale and 1 < axis.scale < 2 for axis in op.axes)
    if isinstance(op, Pool):
        return any(window.dilation > 1 for window in op.windows)
    return isinstance(op, Pad) and op.mode != "constant"


def departs_at(op: Op, shape: Shape) -> bool:
    """For those operators."""
    if isinstance(op, Pool):  # a window may hold nothing but padding
        return any(size < window.dilation for size, window in zip(shape[2:], op.windows, strict=True))
    if not isinstance(op, Pad):  # it copies a tensor that a resize leaves as large
        return op.output_shape(shape) == shape
    kept = [
        size + min(before, 0) + min(after, 0) for size, (before, after) in zip(shape, op.pads, strict=True)
    ]
    too_far = any(max(pads) >= size for size, pads in zip(kept, op.pads, strict=True))
    return 0 in kept or (too_far and op.mode != "edge")
