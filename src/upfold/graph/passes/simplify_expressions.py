"""Simplify the expression of every elementwise node that makes floats."""

from dataclasses import replace

from upfold.expr.simplify import simplify
from upfold.graph.graph import Graph
from upfold.ops.elementwise import Elementwise


def simplify_expressions(graph: Graph) -> Graph:
    nodes = [
        replace(node, op=Elementwise(simplify(node.op.expr, len(node.inputs))))
        if isinstance(node.op, Elementwise) and not graph.is_integer(node.output)
        else node
        for node in graph.nodes
    ]
    return replace(graph, nodes=tuple(nodes))
