"""Converters for Slice and Split, as crops."""

from itertools import accumulate

from upfold.frontends.axes import positive_axes
from upfold.frontends.onnx.builder import Builder
from upfold.frontends.onnx.source_node import SourceNode
from upfold.frontends.refusals import FreeSize, Malformed
from upfold.support.errors import Unsupported
from upfold.ir.ops.movement import Pad

# Exporters write "to the end" as the largest integer of either width.
_ENDLESS = 2**31 - 1


def slice_(builder: Builder, node: SourceNode) -> None:
    starts, ends = (builder.required_integers(node, i, role) for i, role in ((1, "starts"), (2, "ends")))
    if any(step != 1 for step in builder.integers(node, 4, "steps") or ()):
        raise Unsupported("a step other than 1")
    x, listed = node.input(0), builder.integers(node, 3, "axes")
    axes = positive_axes(list(range(len(starts))) if listed is None else listed, builder.rank(x))
    if not len(starts) == len(ends) == len(axes):
        raise Malformed(f"starts, ends and axes must be equally long, got {starts}, {ends} and {axes}")
    crops = {}
    for axis, start, end in zip(axes, starts, ends, strict=True):
        if (size := builder.known_size(x, axis)) is not None:
            kept = range(size)[start:end]
            crops[axis] = (-kept.start, kept.start + len(kept) - size)
        elif start >= 0 and (end < 0 or end >= _ENDLESS):
            crops[axis] = (-start, min(end, 0))
        else:
            raise FreeSize("bounds that depend on a free size")
    _crop(builder, node, crops, node.output)


def split(builder: Builder, node: SourceNode) -> None:
    x, count, lengths = node.input(0), len(node.outputs), builder.integers(node, 1, "split")
    (axis,) = positive_axes([node.integer("axis", 0)], builder.rank(x))
    if (size := builder.known_size(x, axis)) is None:
        raise FreeSize("an axis of free size")
    if node.integer("num_outputs", count) != count or (lengths and "num_outputs" in node.attributes):
        raise Malformed(f"num_outputs must be its count of outputs, {count}, and cannot go with lengths")
    if not lengths:
        if size % count and "num_outputs" not in node.attributes:
            raise Malformed(f"an axis of size {size} does not split into {count} equal parts")
        share = -(-size // count)
        lengths = [*[share] * (count - 1), size - share * (count - 1)]
    if len(lengths) != count or sum(lengths) != size or min(lengths) < 0:
        raise Malformed(f"the lengths {lengths} do not split an axis of size {size} into {count} outputs")
    for output, length, end in zip(node.outputs, lengths, accumulate(lengths), strict=True):
        _crop(builder, node, {axis: (length - end, end - size)}, output or builder.fresh(x))


def _crop(builder: Builder, node: SourceNode, crops: dict[int, tuple[int, int]], output: str) -> None:
    pads = tuple(crops.get(axis, (0, 0)) for axis in range(builder.rank(node.input(0))))
    builder.emit(node, Pad(pads), [node.input(0)], output)
