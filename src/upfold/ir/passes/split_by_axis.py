"""Split operators that a back end does best one axis at a time."""

from collections.abc import Iterator
from dataclasses import replace

from upfold.ir.graph import Graph, Node
from upfold.ir.names import FreshNames
from upfold.ir.ops.movement import Copy, Pad
from upfold.ir.ops.pooling import Reduce
from upfold.support.types import Op


def split_by_axis(graph: Graph) -> Graph:
    """A reduction takes its rows first: many threads can share those, and the sums stay short."""
    fresh = FreshNames.for_graph(graph)
    nodes: list[Node] = []
    dtypes = dict(graph.dtypes)
    for node in graph.nodes:
        *earlier, last = _parts(node.op)
        for op in earlier:
            nodes.append(Node(op, node.inputs, fresh(node.output), node.labels))
            if not (isinstance(op, Reduce) and op.statistic == "mean"):  # a partial mean stays float32
                dtypes[nodes[-1].output] = graph.dtype(node.output)
            node = replace(node, inputs=(nodes[-1].output,))
        nodes.append(replace(node, op=last))
    return replace(graph, nodes=tuple(nodes), dtypes=dtypes)


def _parts(op: Op) -> Iterator[Op]:
    if isinstance(op, Reduce) and len(op.axes) > 1:
        *outer, inner = sorted(op.axes)
        yield from (replace(op, axes=(inner,)), replace(op, axes=tuple(outer)))
    elif isinstance(op, Pad) and op.mode != "constant":
        none = ((0, 0),) * len(op.pads)
        parts = [
            replace(op, pads=(*none[:i], pads, *none[i + 1 :])) for i, pads in enumerate(op.pads) if any(pads)
        ]
        yield from parts if parts else [Copy()]
    else:
        yield op
