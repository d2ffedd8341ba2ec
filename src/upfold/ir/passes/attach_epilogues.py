"""Move elementwise work into the store of the node that feeds it."""

from collections.abc import Mapping
from dataclasses import replace

from upfold.ir.expr.core import Operand, substitute
from upfold.ir.graph import Graph, Node
from upfold.ir.ops.convolution import Convolution
from upfold.ir.ops.elementwise import Elementwise
from upfold.support.types import Shape


def attach_epilogues(
    graph: Graph, shapes: Mapping[str, Shape], kinds: tuple[type, ...] = (Convolution,)
) -> Graph:
    """`kinds` are the operators, each of one input, that can take an epilogue.

    It needs shapes, because none of them can take over a node that broadcasts its result.
    """
    uses = graph.use_counts()
    nodes: dict[str, Node] = {}
    free: dict[str, int] = {}  # the position of each node that can take an epilogue
    for position, node in enumerate(graph.nodes):
        if isinstance(node.op, kinds) and uses[node.output] == 1:
            free[node.output] = position
        elif isinstance(node.op, Elementwise):
            hosts = [name for name in node.inputs if name in free and shapes[name] == shapes[node.output]]
            if hosts:
                # The latest has the shortest way to move, so its input stays alive the least longer.
                node = _merge(nodes.pop(max(hosts, key=free.__getitem__)), node, node.op)
        nodes[node.output] = node
    return replace(graph, nodes=tuple(nodes.values()))


def _merge(host: Node, reader: Node, op: Elementwise) -> Node:
    operands = list(dict.fromkeys([host.output, *host.inputs[1:], *reader.inputs]))
    values = [Operand(operands.index(name)) for name in reader.inputs]
    result = host.epilogue or Operand(0)
    return Node(
        host.op,
        (host.inputs[0], *operands[1:]),
        reader.output,
        host.labels + reader.labels,
        substitute(op.expr, [value if value.index else result for value in values]),
    )
