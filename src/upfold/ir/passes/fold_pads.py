"""Fold zero padding into the convolution after it, and cropping into the transposed one before it."""

from collections.abc import Sequence
from dataclasses import replace

from upfold.ir.dims import Size
from upfold.ir.graph import Graph, Node
from upfold.ir.ops.base import with_item
from upfold.ir.ops.conv import Filter
from upfold.ir.ops.pad import Pad
from upfold.ir.ops.view import Slice
from upfold.ir.ops.window import TransposedWindow
from upfold.ir.passes.base import Rewriter, filter_of, graph_pass
from upfold.ir.values import Value

Amounts = Sequence[tuple[Size, Size]]


@graph_pass()
def fold_pads(graph: Graph) -> Graph:
    b = Rewriter(graph)

    def rule(node: Node) -> Value | None:
        before, folded = b.producer(node.inputs[0]), None
        # Kernels may skip padding, where a weight that is not finite would have made NaN.
        if (conv := filter_of(node)) and not conv.op.transposed and conv.finite:
            if (
                before
                and isinstance(pad := before.op, Pad)
                and (pad.mode, pad.value) == ("constant", conv.op.input_zero)
            ):
                folded = _with_more_padding(conv, pad.pads)
        elif (conv := filter_of(b.feeder(node.inputs[0]))) and conv.op.transposed and (crops := _crops(node)):
            folded = _with_more_padding(conv, crops)
        if not (before and folded):
            return None
        b.merge_labels(before.labels)
        return b.conv(before.inputs[0], folded)

    return b.run(rule)


def _crops(node: Node) -> Amounts | None:
    shape = node.inputs[0].shape
    match node.op:
        case Pad(pads):
            return [(-before, -after) for before, after in pads]
        case Slice(axis, start, count, 1):
            return with_item([(0, 0)] * len(shape), axis, (start, shape[axis] - start - count))
    return None


def _with_more_padding(conv: Filter, pads: Amounts) -> Filter | None:
    if tuple(pads[:2]) != ((0, 0), (0, 0)):
        return None
    windows = []
    for window, (before, after) in zip(conv.op.windows, pads[2:], strict=True):
        if isinstance(window.padding, str) or (isinstance(window, TransposedWindow) and window.wanted_size):
            return None
        if not (isinstance(before, int) and isinstance(after, int)) or min(before, after) < 0:
            return None
        windows.append(replace(window, padding=(window.padding[0] + before, window.padding[1] + after)))
    return replace(conv, op=replace(conv.op, windows=tuple(windows)))
