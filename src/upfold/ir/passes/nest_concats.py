"""Let a concatenation that extends an earlier one take that as its first part.

Each layer of a dense block joins all that came before it. Nested, they lie in one tensor, with no copy.
"""

from upfold.ir.graph import Graph, Node
from upfold.ir.ops.base import Op
from upfold.ir.ops.concat import Concat
from upfold.ir.passes.base import Rewriter, graph_pass
from upfold.ir.values import Value


@graph_pass()
def nest_concats(graph: Graph) -> Graph:
    b, earlier = Rewriter(graph), dict[tuple[Op, tuple[Value, ...]], Value]()

    def rule(node: Node) -> Value | None:
        if not isinstance(node.op, Concat):
            return None
        start = earlier.pop((node.op, node.inputs[:-1]), None)
        earlier[node.op, node.inputs] = node.output
        return start and b.add(node.op, start, node.inputs[-1], dtype=node.output.dtype)

    return b.run(rule)
