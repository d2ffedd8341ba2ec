"""Move elementwise work into the store of the node that feeds it."""

from collections.abc import Callable
from dataclasses import replace

from upfold.ir.dims import Dims
from upfold.ir.expr.core import Operand, substitute
from upfold.ir.graph import Epilogue, Graph, Node, joined_labels
from upfold.ir.ops.map import Map
from upfold.ir.passes.base import Pass, graph_pass
from upfold.ir.values import Value


def attach_epilogues(kinds: tuple[type, ...], same_shape: Callable[[Dims, Dims], bool]) -> Pass:
    """`kinds` are the operators whose kernels take an epilogue. None can take one that broadcasts its result.

    Whether a sum of two branches does so may depend on the sizes, and is then for `same_shape` to say.
    """

    @graph_pass()
    def attach(graph: Graph) -> Graph:
        uses = graph.use_counts()
        nodes: dict[Value, Node] = {}
        free: dict[Value, int] = {}  # the position of each node that can take an epilogue
        for position, node in enumerate(graph.nodes):
            if isinstance(node.op, kinds) and uses[node.output] == 1:
                free[node.output] = position
            elif isinstance(node.op, Map):
                hosts = [x for x in node.inputs if x in free and same_shape(x.shape, node.output.shape)]
                if hosts:
                    # The latest has the shortest way to move, so its input stays alive the least longer.
                    node = _merge(nodes.pop(max(hosts, key=free.__getitem__)), node, node.op)
            nodes[node.outputs[0]] = node
        return replace(graph, nodes=tuple(nodes.values()))

    return attach


def _merge(host: Node, reader: Node, op: Map) -> Node:
    operands = list(dict.fromkeys([host.output, *reader.inputs]))
    expr = substitute(op.expr, [Operand(operands.index(x)) for x in reader.inputs])
    epilogue = Epilogue(expr, tuple(operands[1:]))
    return Node(host.op, host.inputs, reader.outputs, joined_labels(host.labels, reader.labels), epilogue)
