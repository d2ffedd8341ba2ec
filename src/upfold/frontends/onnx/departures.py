"""Where ONNX Runtime departs from the specification.

The stand-in for its session gives its answer, or refuses the node where that answer depends on its version or
on a size that is not known yet. `upfold.load` keeps such nodes from it.
"""

from dataclasses import replace
from fractions import Fraction
from math import floor

import numpy as np

from upfold.frontends.onnx.builder import Builder
from upfold.frontends.onnx.gain import CONVOLUTIONS
from upfold.frontends.onnx.operators import OPERATORS
from upfold.frontends.onnx.resize import resize_op
from upfold.frontends.onnx.source_node import SourceNode
from upfold.frontends.onnx.windowed import check_input_rank, kernel_windows, pool_op
from upfold.support.errors import Unsupported
from upfold.ir.expr.core import where_less
from upfold.ir.expr.functions import clamp
from upfold.ir.ops.movement import Pad
from upfold.ir.ops.pooling import Pool, Statistic
from upfold.ir.ops.resize import Resize, ResizeAxis
from upfold.ir.ops.window import TransposedWindow, Window
from upfold.support.types import Op, Shape

# Scales in such steps give the same sizes and ties in float32 as in exact arithmetic.
_FINEST_STEP = 32
_RESIZES = ("Resize", "Upsample")
_POOLS: dict[str, Statistic] = {"AveragePool": "mean", "MaxPool": "max"}
MAY_DEPART = frozenset({*_RESIZES, *_POOLS, *CONVOLUTIONS})


def convert_like_onnxruntime(builder: Builder, node: SourceNode) -> None:
    kind = node.op_type
    if kind in CONVOLUTIONS:
        _check_convolution(builder, node)
    if kind in _RESIZES:
        builder.emit(node, _resize_op(builder, node), [node.input(0)])
    elif kind == "ThresholdedRelu":  # NaN gives zero
        alpha = node.number("alpha", 1.0)
        builder.emit_elementwise(node, [node.input(0)], lambda x: where_less(alpha, x, x, 0.0))
    elif kind == "AveragePool":
        builder.emit(node, _pool_op(builder, node), [node.input(0)])
    elif kind == "MaxPool":
        _emit_max_pool(builder, node, _pool_op(builder, node))
    else:
        OPERATORS[kind].convert(builder, node)


def may_depart(builder: Builder, node: SourceNode) -> bool:
    """Whether ONNX Runtime might give other shapes or positions for a node that upfold has converted."""
    try:
        if node.op_type in _RESIZES:
            sizes = [builder.known_size(node.input(0), axis) for axis in range(builder.rank(node.input(0)))]
            axes = zip(_resize_op(builder, node).axes, sizes, strict=True)
            return any(wanted and not _is_simple(_stored_scale(wanted, size)) for wanted, size in axes)
        if node.op_type in _POOLS:
            return _pool_op(builder, node) != pool_op(_POOLS[node.op_type], builder, node)
        if node.op_type in CONVOLUTIONS:
            _check_convolution(builder, node)
    except Unsupported:
        return True
    return False


def _own_way(what: str) -> Unsupported:
    return Unsupported(f"{what}, which ONNX Runtime treats in its own way")


def _resize_op(builder: Builder, node: SourceNode) -> Resize:
    op, x = resize_op(builder, node), node.input(0)
    if op.aspect_policy != "stretch":
        raise _own_way("keep_aspect_ratio_policy")
    if node.integer("exclude_outside", 0):
        raise _own_way("exclude_outside")
    axes = [
        _resized_axis(op, wanted, builder.known_size(x, axis), axis) for axis, wanted in enumerate(op.axes)
    ]
    return replace(op, axes=tuple(axes), float32_positions=True)


def _resized_axis(op: Resize, wanted: ResizeAxis | None, source: int | None, axis: int) -> ResizeAxis | None:
    if wanted is None or (source and wanted.size == source):
        return None
    if op.mode == "linear" and (axis < 2 or op.coordinates == "tf_half_pixel_for_nn"):
        raise _own_way("a linear resize that may shift or blend the batch or the channels")
    scale = _stored_scale(wanted, source)
    if op.coordinates == "half_pixel_symmetric" and scale not in (2, 4, 8, 16):
        raise _own_way("half_pixel_symmetric and a scale that is no power of two")
    # Its later versions take what is nearly a tie for one.
    if op.mode == "nearest" and op.rounding.startswith("round") and not _is_simple(scale):
        raise _own_way("positions that may be near a tie")
    if wanted.size or not scale:
        return wanted
    # The size is a product in float32 in some versions, and in float64 in others.
    size = float((source or 0) * scale)
    if not _is_simple(scale) and (not source or floor(np.float32(size)) != floor(size)):
        raise _own_way("a size that depends on the rounding of its scale")
    return ResizeAxis(scale=float(scale))


def _stored_scale(wanted: ResizeAxis, source: int | None) -> Fraction | None:
    """Not the fraction that was meant."""
    if wanted.scale:
        return Fraction(float(np.float32(float(wanted.scale))))
    return Fraction(wanted.size, source) if source and wanted.size else None


def _is_simple(scale: Fraction | None) -> bool:
    return scale is not None and _FINEST_STEP % scale.denominator == 0


def _check_convolution(builder: Builder, node: SourceNode) -> None:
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


def _pool_op(builder: Builder, node: SourceNode) -> Pool:
    op = pool_op(_POOLS[node.op_type], builder, node)
    for axis, window in enumerate(op.windows, 2):
        _check_same_padding(window, builder.known_size(node.input(0), axis), most_unread=0)
    # Its versions differ in what they count of a window that overhangs, or of uneven padding.
    paddings = {window.padding for window in op.windows}
    is_even = len(paddings) == 1 and all(isinstance(pair, tuple) and pair[0] == pair[1] for pair in paddings)
    if op.count_padding and (node.flag("ceil_mode") or not is_even):
        raise _own_way("count_include_pad and ceil_mode or uneven padding")
    # It rounds up with auto_pad="VALID" too.
    windows = [replace(w, ceil_mode=node.flag("ceil_mode")) if w.padding == (0, 0) else w for w in op.windows]
    return replace(op, windows=tuple(windows))


def _emit_max_pool(builder: Builder, node: SourceNode, op: Pool) -> None:
    """Its maxima start from the lowest finite value, which shows where a mask of -inf fills a window."""
    x = node.input(0)
    if builder.type_of(x) != "float32" or builder.tensor(x) in builder.regions.dequantized:
        builder.emit(node, op, [x])
        return
    pooled = builder.emit(node, op, [x], builder.fresh(x))
    builder.emit_elementwise(node, [pooled], lambda y: clamp(y, float(np.finfo(np.float32).min), None))


def _check_same_padding(window: Window, size: int | None, most_unread: int) -> None:
    """Where the last window ends more than `most_unread` short of the input's end, it crops or fails."""
    if isinstance(window.padding, str):
        if window.dilation > 1:
            raise _own_way("automatic padding and dilations")
        if ((size - 1) % window.stride + 1 if size else window.stride) - window.span > most_unread:
            raise _own_way("automatic padding and a stride longer than the kernel")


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
