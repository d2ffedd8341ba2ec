"""Apply a map to a matrix product before its rows are regrouped, so that it joins the product's store."""

from upfold.ir.graph import Graph, Node
from upfold.ir.ops.conv import Conv
from upfold.ir.ops.map import Map
from upfold.ir.ops.view import Reshape, Transpose
from upfold.ir.passes.base import Rewriter, graph_pass
from upfold.ir.values import Value


@graph_pass()
def hoist_maps(graph: Graph) -> Graph:
    b = Rewriter(graph)
    hoisted: set[Value] = set()

    def product_in(x: Value) -> Value | None:
        match b.producer(x):
            case Node(Reshape(), (rows,)) if x.rank and rows.shape[-1:] == x.shape[-1:]:
                match b.producer(rows):
                    case Node(Transpose(), (source,)) if (conv := b.producer(source)) and isinstance(
                        conv.op, Conv
                    ):
                        return rows
                return rows if rows in hoisted else None
        return None

    def rule(node: Node) -> Value | None:
        y = node.output
        products = (product_in(x) for x in node.inputs if x.shape == y.shape)
        if not (isinstance(node.op, Map) and (rows := next(filter(None, products), None))):
            return None
        if any(x.shape != y.shape and set(x.shape[:-1]) - {1} for x in node.inputs):
            return None
        ones = (1,) * (rows.rank - 1)
        inputs = (
            b.reshape(x, rows.shape if x.shape == y.shape else (*ones, x.shape[-1])) for x in node.inputs
        )
        hoisted.add(result := b.add(node.op, *inputs, dtype=y.dtype))
        return b.reshape(result, y.shape)

    return b.run(rule)
