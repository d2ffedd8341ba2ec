"""Fold zero padding into the convolution after it, and cropping into the transposed one before it."""

from dataclasses import replace

from upfold.ir.graph import Graph, Node, joined_labels
from upfold.ir.ops.convolution import Convolution
from upfold.ir.ops.movement import Pad
from upfold.ir.ops.window import TransposedWindow


def fold_pads(graph: Graph) -> Graph:
    uses = graph.use_counts()
    nodes: dict[str, Node] = {}
    for node in graph.nodes:
        if before := nodes.get(node.inputs[0]):
            folded = None
            match before.op, node.op:
                # Kernels may skip padding, where a weight that is not finite would have made NaN.
                case Pad(pads, "constant", value), Convolution(transposed=False, finite=True) as op:
                    folded = _with_more_padding(op, pads) if value == op.input_zero else None
                case Convolution(transposed=True) as op, Pad(pads) if uses[before.output] == 1:
                    folded = _with_more_padding(op, tuple((-start, -end) for start, end in pads))
            if folded:
                node = Node(folded, before.inputs, node.output, joined_labels(before.labels, node.labels))
        nodes[node.output] = node
    return replace(graph, nodes=tuple(nodes.values()))


def _with_more_padding(op: Convolution, pads: tuple[tuple[int, int], ...]) -> Convolution | None:
    if pads[:2] != ((0, 0), (0, 0)) or min(map(min, pads)) < 0:
        return None
    windows = []
    for window, (before, after) in zip(op.windows, pads[2:], strict=True):
        if isinstance(window.padding, str) or (isinstance(window, TransposedWindow) and window.wanted_size):
            return None
        windows.append(replace(window, padding=(window.padding[0] + before, window.padding[1] + after)))
    return replace(op, windows=tuple(windows))
