"""Split operators that a back end does best one axis at a time."""

from collections.abc import Iterator
from dataclasses import replace

from upfold.graph.graph import Graph, Node
from upfold.ops.base import Op
from upfold.ops.movement import Copy, Pad
from upfold.ops.pooling import Reduce


def split_by_axis(graph: Graph) -> Graph:
    """A reduction takes its rows first: many threads can share those, and the sums stay short."""
    taken = {*graph.inputs, *graph.constants, *(node.output for node in graph.nodes)}
    nodes: list[Node] = []
    for node in graph.nodes:
        *earlier, last = _parts(node.op)
        for op in earlier:
            name = f"{node.output}'"
            while name in taken:
                name += "'"
            taken.add(name)
            nodes.append(Node(op, node.inputs, name, node.labels))
            node = replace(node, inputs=(name,))
        nodes.append(replace(node, op=last))
    return replace(graph, nodes=tuple(nodes))


def _parts(op: Op) -> Iterator[Op]:
    if isinstance(op, Reduce) and len(op.axes) > 1:
        *outer, inner = sorted(op.axes)
        yield from (replace(op, axes=(inner,)), replace(op, axes=tuple(outer)))
    elif isinstance(op, Pad) and op.mode != "constant":
        none = ((0, 0),) * len(op.pads)
        parts = [
            replace(op, pads=(*none[:i], pads, *none[i + 1 :])) for i, pads in enumerate(op.pads) if any(pads)
        ]
        yield from parts or [Copy()]
    else:
        yield op
