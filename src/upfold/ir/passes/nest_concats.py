"""Let a concatenation that extends an earlier one take that as its first part.

Each layer of a dense block joins all that came before it. Nested, they lie in one tensor, with no copy.
"""

from collections.abc import Hashable

from upfold.ir.graph import Graph, Node
from upfold.ir.ops.concat import Concat
from upfold.ir.passes.base import Rewriter, graph_pass
from upfold.ir.values import Value


@graph_pass()
def nest_concats(graph: Graph) -> Graph:
    b, earlier = Rewriter(graph), dict[Hashable, Value]()

    def rule(node: Node) -> Value | None:
        if not isinstance(node.op, Concat):
            return None
        op, y = node.op, node.output
        start = earlier.pop((op, y.dtype, node.inputs[:-1]), None)
        earlier[op, y.dtype, node.inputs] = y
        return start and b.add(op, start, node.inputs[-1], dtype=y.dtype)

    return b.run(rule)
