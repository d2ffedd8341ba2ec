"""Where ONNX Runtime departs from the specification.

The stand-in for its session gives its answer, or refuses the node where that answer depends on its version or
on a size that is not known yet. `upfold.load` keeps such nodes from it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from math import floor

import numpy as np

from upfold.frontends.onnx.call import Call
from upfold.frontends.onnx.casts import target_type
from upfold.frontends.onnx.operators import OPERATORS
from upfold.frontends.onnx.quantization import division_type
from upfold.frontends.onnx.recurrent import leaves_defaults
from upfold.frontends.onnx.regions import Regions
from upfold.frontends.onnx.resize import resize_op
from upfold.frontends.onnx.slicing import ENDLESS, slice_bounds
from upfold.frontends.onnx.source_node import CONVOLUTIONS
from upfold.frontends.onnx.table import Converter, primitive
from upfold.frontends.onnx.windowed import kernel_windows, pool_op
from upfold.ir.dims import Formula, Size, exact_quotient
from upfold.ir.expr.core import where_less
from upfold.ir.expr.functions import clamp
from upfold.ir.ops.pool import Pool
from upfold.ir.ops.resize import Resize, ResizeAxis
from upfold.ir.ops.window import TransposedWindow, Window
from upfold.ir.values import Value
from upfold.support.errors import Unsupported
from upfold.support.types import LARGEST_FLOAT32

# Scales in such steps give the same sizes and ties in float32 as in exact arithmetic.
_FINEST_STEP = 32
_RESIZES, _POOLS = ("Resize", "Upsample"), ("AveragePool", "LpPool", "MaxPool")
# Forms of a node that it reads in its own way, and their descriptions.
_FORMS: dict[str, tuple[Callable[[Call], bool], str]] = {
    **dict.fromkeys(("GRU", "LSTM", "RNN"), (leaves_defaults, "an activation's default alpha or beta")),
    "NonZero": (lambda node: not node.value().rank, "a scalar"),
}
# Forms for which the converter has its reading too.
_FOLLOWED: dict[str, Callable[[Call], bool]] = {
    "OneHot": lambda node: node.file.opset < 11,
    "Squeeze": lambda node: node.has_input(1) and node.value(1).shape == (0,),
}
MAY_DEPART = frozenset({*_RESIZES, *_POOLS, *CONVOLUTIONS, *_FORMS, *_FOLLOWED, "Slice"})


def may_depart(node: Call) -> bool:
    try:
        if node.op_type in _RESIZES:
            axes = zip(_resize_op(node).axes, node.value().shape, strict=True)
            return any(wanted and not _is_simple(_stored_scale(wanted, size)) for wanted, size in axes)
        if node.op_type in _POOLS:
            return _pool_op(node) != pool_op(node)
        if node.op_type in _FORMS:
            return _FORMS[node.op_type][0](node)
        if node.op_type in _FOLLOWED:
            return _FOLLOWED[node.op_type](node)
        if node.op_type in MAY_DEPART:
            _check_geometry(node)
    except Unsupported:
        return True
    return False


def _own_way(what: str) -> Unsupported:
    return Unsupported(f"{what}, which ONNX Runtime treats in its own way")


def _resize_op(node: Call) -> Resize:
    op, shape = resize_op(node), node.value().shape
    if op.aspect_policy != "stretch":
        raise _own_way("keep_aspect_ratio_policy")
    if node.integer("exclude_outside", 0) and not op.filter:
        raise _own_way("exclude_outside")
    axes = [_resized_axis(op, wanted, shape[axis], axis) for axis, wanted in enumerate(op.axes)]
    return replace(op, axes=tuple(axes), float32_positions=True)


def _resized_axis(op: Resize, wanted: ResizeAxis | None, source: Size, axis: int) -> ResizeAxis | None:
    if wanted is None:
        return None
    if isinstance(wanted.scale, Formula):
        raise _own_way("a scale that is worked out from free sizes")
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
    size = float(source * scale) if isinstance(source, int) else None
    if not _is_simple(scale) and (not size or floor(np.float32(size)) != floor(size)):
        raise _own_way("a size that depends on the rounding of its scale")
    return ResizeAxis(scale=float(scale))


def _stored_scale(wanted: ResizeAxis, source: Size) -> Fraction | None:
    """Not the fraction that was meant."""
    if isinstance(wanted.scale, float | Fraction):
        return Fraction(float(np.float32(float(wanted.scale))))
    if isinstance(wanted.size, int) and isinstance(source, int):
        return Fraction(wanted.size, source) if source else None
    quotient = exact_quotient(wanted.size or 0, source)
    return Fraction(quotient) if isinstance(quotient, int) and quotient else None


def _is_simple(scale: Fraction | None) -> bool:
    return scale is not None and _FINEST_STEP % scale.denominator == 0


def _checked(b: Regions, node: Call) -> Value | Sequence[Value | None]:
    _check_geometry(node)
    return OPERATORS[node.op_type].convert(b, node)


def _check_geometry(node: Call) -> None:
    """Of a convolution or a slice."""
    if node.op_type == "Slice":  # it runs backwards to the start, where the specification leaves nothing
        if any(step < 0 and end in (ENDLESS, 2**63 - 1) for _, _, end, step in slice_bounds(node)):
            raise _own_way("a negative step towards the largest integer")
        return
    weight = node.constant(3 if node.op_type == "QLinearConv" else 1, "weights", bulk=True)
    for window, size in zip(kernel_windows(node, weight), node.value().shape[2:], strict=True):
        if not isinstance(window, TransposedWindow):
            _check_same_padding(window, size, most_unread=1)
        elif window.wanted_size:
            pads = window.pads_at(size) if isinstance(size, int) else None
            if not size or not pads or min(pads) < 0 or sum(pads) >= window.span:
                raise _own_way("an output_shape that may not suit its input")
        elif isinstance(window.padding, str) and window.span + window.output_padding < window.stride:
            raise _own_way("automatic padding and a stride longer than the kernel")


def _pool_op(node: Call) -> Pool:
    op = pool_op(node)
    for window, size in zip(op.windows, node.value().shape[2:], strict=True):
        _check_same_padding(window, size, most_unread=0)
    # Its versions differ in what they count of a window that overhangs, or of uneven padding.
    paddings = {window.padding for window in op.windows}
    is_even = len(paddings) == 1 and all(isinstance(pair, tuple) and pair[0] == pair[1] for pair in paddings)
    if op.count_padding and (node.flag("ceil_mode") or not is_even):
        raise _own_way("count_include_pad and ceil_mode or uneven padding")
    # It rounds up with auto_pad="VALID" too.
    windows = [replace(w, ceil_mode=node.flag("ceil_mode")) if w.padding == (0, 0) else w for w in op.windows]
    return replace(op, windows=tuple(windows))


def _max_pool(b: Regions, node: Call) -> Value:
    """Its maxima start from the lowest finite value, which shows where a mask of -inf fills a window."""
    y = b.add(_pool_op(node), x := node.value())
    if x.dtype != "float32" or x in b.dequantized:
        return y
    return b.map(lambda y: clamp(y, -LARGEST_FLOAT32, None), y)


def _thresholded_relu(b: Regions, node: Call) -> Value:
    """NaN gives zero."""
    alpha = node.number("alpha", 1.0)
    return b.map(lambda x: where_less(alpha, x, x, 0.0), node.real())


def _unless(departs: Callable[[Call], object], what: str) -> Converter:
    def convert(b: Regions, node: Call) -> Value | Sequence[Value | None]:
        if departs(node):
            raise _own_way(what)
        return OPERATORS[node.op_type].convert(b, node)

    return convert


def _may_divide_by_zero(node: Call) -> bool:
    return (divisor := node.value(1)).is_integer and not (divisor.is_constant and divisor.array.all())


def _on_computed(node: Call, kind: str) -> bool:
    """Arithmetic on sizes stays with upfold, which needs its results."""
    return kind in node.value().dtype and not all(node.value(i).is_known for i in range(len(node.inputs)))


LIKE_ONNXRUNTIME: dict[str, Converter] = {
    **{name: _unless(*form) for name, form in _FORMS.items()},
    **dict.fromkeys(
        ("ArgMax", "ArgMin", "Hardmax", "ReduceMin"),
        _unless(lambda node: _on_computed(node, "float"), "floats that may be NaN"),
    ),
    **dict.fromkeys(
        ("Div", "Mod"),
        _unless(
            lambda node: _on_computed(node, "int") and _may_divide_by_zero(node), "a divisor that may be 0"
        ),
    ),
    **dict.fromkeys(("DFT", "STFT"), _unless(lambda node: True, "bins whose phase is only rounding error")),
    **dict.fromkeys(
        ("ScatterElements", "ScatterND"),
        _unless(
            lambda node: "reduction" in node.attributes and node.text("reduction") in ("max", "min"),
            "extremes that may be NaN",
        ),
    ),
    "AffineGrid": _unless(lambda node: node.flag("align_corners"), "align_corners and a size that may be 1"),
    "Attention": _unless(
        lambda node: (
            node.wants(3)
            or node.number("softcap", 0.0) < 0
            or (node.has_input(3) and node.value(3).dtype != "bool")
        ),
        "its scores as an output, a negative softcap, or a mask that may be the lowest float for all keys",
    ),
    **dict.fromkeys(
        ("Cast", "CastLike"), _unless(lambda node: target_type(node).startswith("float8"), "8-bit floats")
    ),
    "LpPool": _unless(may_depart, "this padding"),
    "MeanVarianceNormalization": _unless(lambda node: True, "a variance that may be 0"),
    "Pow": _unless(lambda node: _on_computed(node, "int"), "integers that may overflow"),
    "QuantizeLinear": _unless(lambda node: division_type(node) != "float32", "a division in 16 bits"),
    "RoiAlign": _unless(
        lambda node: "mode" in node.attributes and node.text("mode") == "max", "extremes that may be NaN"
    ),
    "TopK": _unless(lambda node: not node.flag("sorted", True), "unsorted results"),
    **dict.fromkeys((*CONVOLUTIONS, "Slice"), _checked),
    **dict.fromkeys(_RESIZES, primitive(_resize_op)),
    "AveragePool": primitive(_pool_op),
    "MaxPool": _max_pool,
    "ThresholdedRelu": _thresholded_relu,
}


def _check_same_padding(window: Window, size: Size, most_unread: int) -> None:
    """Where the last window ends more than `most_unread` short of the input's end, it crops or fails."""
    if isinstance(window.padding, str):
        if window.dilation > 1:
            raise _own_way("automatic padding and dilations")
        last = (size - 1) % window.stride + 1 if isinstance(size, int) else window.stride
        if last - window.span > most_unread:
            raise _own_way("automatic padding and a stride longer than the kernel")
