"""Converters for pools and reductions, and the windows of convolutions."""

from upfold.frontends.axes import positive_axes
from upfold.frontends.onnx.builder import Builder
from upfold.frontends.onnx.source_node import SourceNode
from upfold.frontends.refusals import Malformed
from upfold.support.errors import Unsupported
from upfold.ir.ops.convolution import check_weight_shape
from upfold.ir.ops.movement import UnitAxes
from upfold.ir.ops.pooling import Pool, Reduce, Statistic
from upfold.ir.ops.window import Padding, TransposedWindow, Window
from upfold.support.types import MAX_RANK, Array


def kernel_windows(node: SourceNode, weight: Array) -> tuple[Window, ...]:
    """The windows of any kind of convolution."""
    check_weight_shape(weight.shape)
    kernel = node.integers("kernel_shape", list(weight.shape[2:]))
    return _transposed_windows(node, kernel) if node.op_type == "ConvTranspose" else _windows(node, kernel)


def check_input_rank(builder: Builder, node: SourceNode, windows: tuple[Window, ...]) -> None:
    rank = builder.rank(node.input(0))
    if not windows or rank != len(windows) + 2:
        raise Malformed(f"a kernel with {len(windows)} axes does not fit an input with {rank}")


def pool(statistic: Statistic, builder: Builder, node: SourceNode) -> None:
    builder.emit(node, pool_op(statistic, builder, node), [node.input(0)])


def pool_op(statistic: Statistic, builder: Builder, node: SourceNode) -> Pool:
    windows = _windows(node, node.integers("kernel_shape"))
    op = Pool(statistic, windows, node.flag("count_include_pad"))
    check_input_rank(builder, node, windows)
    return op


def global_pool(statistic: Statistic, builder: Builder, node: SourceNode) -> None:
    if (rank := builder.rank(node.input(0))) < 2:
        raise Malformed(f"its input needs a batch and channels, got {rank} axes")
    _emit_reduction(builder, node, statistic, list(range(2, rank)), keep_axes=True)


def reduction(statistic: Statistic, builder: Builder, node: SourceNode) -> None:
    rank = builder.rank(node.input(0))
    # The specification does not forbid naming an axis twice.
    axes = list({positive_axes([axis], rank)[0] for axis in builder.integers(node, 1, "axes") or []})
    if not axes and not node.flag("noop_with_empty_axes"):
        axes = list(range(rank))
    _emit_reduction(builder, node, statistic, sorted(axes), node.flag("keepdims", True))


def _emit_reduction(
    builder: Builder, node: SourceNode, statistic: Statistic, axes: list[int], keep_axes: bool
) -> None:
    x = node.input(0)
    if not axes:
        builder.alias(node.output, x)
        return
    rank = builder.rank(x)
    # Leading axes of size 1 make batch and channel axes spatial.
    added = max(2 - axes[0], 0)
    if rank + added > MAX_RANK:
        raise Unsupported(f"axis {axes[0]} of {rank}")
    if added:
        x = builder.emit(node, UnitAxes((*[None] * added, *range(rank))), [x], builder.fresh(x))
    op = Reduce(statistic, tuple(axis + added for axis in axes))
    if keep_axes and not added:
        builder.emit(node, op, [x])
        return
    reduced = builder.emit(node, op, [x], builder.fresh(x))
    builder.emit(
        node, UnitAxes(tuple(a + added for a in range(rank) if keep_axes or a not in axes)), [reduced]
    )


def _windows(node: SourceNode, kernel: list[int]) -> tuple[Window, ...]:
    # With automatic padding, the specification's output size is the same in both rounding modes.
    ceil_mode = node.flag("ceil_mode") and _auto_pad(node) == "NOTSET"
    return tuple([Window(*axis, ceil_mode) for axis in _geometry(node, kernel)])


def _transposed_windows(node: SourceNode, kernel: list[int]) -> tuple[Window, ...]:
    rank = len(kernel)
    geometry = _geometry(node, kernel)
    extras = node.integers("output_padding", [0] * rank)
    if "output_shape" not in node.attributes:
        return tuple(TransposedWindow(*a, output_padding=e) for a, e in zip(geometry, extras, strict=True))
    sizes = node.integers("output_shape")
    if len(sizes) not in (rank, rank + 2):  # some exporters include the batch and the channels
        raise Malformed(f"output_shape must have {rank} values, got {sizes}")
    padding: Padding = "same" if _auto_pad(node) == "SAME_UPPER" else "same_lower"
    return tuple(
        TransposedWindow(*axis[:3], padding, output_padding=extra, wanted_size=size)
        for axis, extra, size in zip(geometry, extras, sizes[-rank:], strict=True)
    )


def _geometry(node: SourceNode, kernel: list[int]) -> list[tuple[int, int, int, Padding]]:
    """The kernel size, stride, dilation and padding of each axis."""
    rank = len(kernel)
    paddings: list[Padding]
    ones = [1] * rank
    strides, dilations = node.integers("strides", ones), node.integers("dilations", ones)
    for name, values in (("kernel_shape", kernel), ("strides", strides), ("dilations", dilations)):
        if values and min(values) < 1:
            raise Malformed(f"{name} must be positive, got {values}")
    match _auto_pad(node):
        case "NOTSET":
            pads = node.integers("pads", [0] * 2 * rank)
            paddings = list(zip(pads[:rank], pads[rank:], strict=True))
        case _ if "pads" in node.attributes and any(node.integers("pads")):
            raise Unsupported("both pads and auto_pad")
        case "VALID":
            paddings = [(0, 0)] * rank
        case "SAME_UPPER":
            paddings = ["same"] * rank
        case _:
            paddings = ["same_lower"] * rank
    return list(zip(kernel, strides, dilations, paddings, strict=True))


def _auto_pad(node: SourceNode) -> str:
    return node.choice("auto_pad", "NOTSET", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
