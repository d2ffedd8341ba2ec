"""Pool only the channels that a slice then keeps. The pool can then also be fused with its reader."""

from upfold.ir.graph import Graph, Node
from upfold.ir.ops.pool import Pool
from upfold.ir.ops.view import Slice
from upfold.ir.passes.base import Rewriter, graph_pass
from upfold.ir.values import Value


@graph_pass()
def hoist_slices(graph: Graph) -> Graph:
    if not any(isinstance(node.op, Slice) for node in graph.nodes):
        return graph
    b = Rewriter(graph)

    def rule(node: Node) -> Value | None:
        keeps_channels = isinstance(node.op, Slice) and (node.op.axis, node.op.step) == (1, 1)
        if not (keeps_channels and (pool := b.feeder(node.inputs[0])) and isinstance(pool.op, Pool)):
            return None
        b.merge_labels(pool.labels)
        return b.add(pool.op, b.add(node.op, pool.inputs[0]), dtype=pool.output.dtype)

    return b.run(rule)
