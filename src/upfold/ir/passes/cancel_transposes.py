"""Run the nodes around convolutions with their axes in the convolutions' order, so that transposes cancel.

A channels-last file, and a matrix product with constant weights, put a transpose on each side of every
convolution. Operators that can take their axes in any order get a *frame* from their neighbours: the order in
which they then run. Transposes remain only where two frames meet.
"""

from dataclasses import replace

from upfold.ir.graph import Graph, Node
from upfold.ir.ops.base import Permutation, inverse, permute
from upfold.ir.ops.view import Transpose
from upfold.ir.passes.base import Rewriter, graph_pass, substituted
from upfold.ir.values import Value


def has_no_stacked_transposes(graph: Graph) -> bool:
    transposes = [node for node in graph.nodes if isinstance(node.op, Transpose)]
    return {node.output for node in transposes}.isdisjoint(node.inputs[0] for node in transposes)


@graph_pass(ensures=(has_no_stacked_transposes,))
def cancel_transposes(graph: Graph) -> Graph:
    if not any(isinstance(node.op, Transpose) for node in graph.nodes):
        return graph
    b, frames = Rewriter(graph), _frames(graph)
    # For each old value: a new one, and the frame in which that holds it.
    held: dict[Value, tuple[Value, Permutation]] = {}
    transposed: dict[tuple[Value, Permutation], Value] = {}

    def in_frame(value: Value, frame: Permutation | None = None) -> Value:
        source, own = held.get(value) or (value, _plain(value))
        if own == (frame or _plain(value)):
            return source
        key = source, permute(inverse(own), frame or _plain(value))
        if key not in transposed:
            transposed[key] = b.transpose(*key)
        return transposed[key]

    for node in graph.nodes:
        b.labels, first = node.labels, node.outputs[0]
        if isinstance(node.op, Transpose):
            source, own = held.get(node.inputs[0]) or (node.inputs[0], _plain(first))
            held[first] = source, permute(inverse(node.op.order), own)
        elif (frame := frames.get(first)) and frame != _plain(first) and (op := node.op.permuted(frame)):
            inputs = tuple([in_frame(x, frame if x.rank == first.rank else None) for x in node.inputs])
            held[first] = replace(first, shape=permute(first.shape, frame)), frame
            b.keep(Node(op, inputs, (held[first][0],), node.labels))
        else:
            b.keep(substituted(node, {x: in_frame(x) for x in node.inputs if x in held}))
    return b.finish(list(map(in_frame, graph.outputs)))


def _frames(graph: Graph) -> dict[Value, Permutation]:
    """Spreads from the operators that have channels: forwards, backwards, and on along what that reached."""
    frames: dict[Value, Permutation] = {}
    for nodes in (graph.nodes, graph.nodes[::-1], graph.nodes):
        for node in nodes:
            x, y = node.inputs[0], node.outputs[0]
            if node.op.channels_first:
                frames.setdefault(x, _plain(x))
                frames[y] = _plain(y)
            elif isinstance(node.op, Transpose):
                if x in frames and y not in frames:
                    frames[y] = permute(inverse(node.op.order), frames[x])
                elif y in frames and x not in frames:
                    frames[x] = permute(node.op.order, frames[y])
            elif not all(value in frames for value in (y, *node.inputs) if not value.is_known):
                tied = [y, *(value for value in node.inputs if value.rank == y.rank and not value.is_known)]
                frame = next((frames[value] for value in tied if value in frames), None)
                if frame and node.op.permuted(frame):
                    frames.update({value: frame for value in tied if value not in frames})
    return frames


def _plain(value: Value) -> Permutation:
    return tuple(range(value.rank))
