"""Move elementwise work into the store of the convolution that feeds it."""

from collections.abc import Mapping
from dataclasses import replace

from upfold.expr.core import Operand, substitute
from upfold.graph.graph import Graph, Node
from upfold.ops.base import Shape
from upfold.ops.convolution import Convolution
from upfold.ops.elementwise import Elementwise


def attach_epilogues(graph: Graph, shapes: Mapping[str, Shape]) -> Graph:
    """Needs shapes, because a convolution cannot take over a node that broadcasts its result."""
    uses = graph.use_counts()
    nodes: dict[str, Node] = {}
    free: dict[str, int] = {}  # the position of each convolution that can take an epilogue
    for position, node in enumerate(graph.nodes):
        if isinstance(node.op, Convolution) and uses[node.output] == 1:
            free[node.output] = position
        elif isinstance(node.op, Elementwise):
            hosts = [name for name in node.inputs if name in free and shapes[name] == shapes[node.output]]
            if hosts:
                # The latest has the shortest way to move, so its input stays alive the least longer.
                node = _merge(nodes.pop(max(hosts, key=free.__getitem__)), node, node.op)
        nodes[node.output] = node
    return replace(graph, nodes=tuple(nodes.values()))


def _merge(convolution: Node, reader: Node, op: Elementwise) -> Node:
    operands = list(dict.fromkeys([convolution.output, *convolution.inputs[1:], *reader.inputs]))
    values = [Operand(operands.index(name)) for name in reader.inputs]
    result = convolution.epilogue or Operand(0)
    return Node(
        convolution.op,
        (convolution.inputs[0], *operands[1:]),
        reader.output,
        convolution.labels + reader.labels,
        substitute(op.expr, [value if value.index else result for value in values]),
    )
