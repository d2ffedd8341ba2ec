"""Merge two pointwise convolutions with nothing between them, where one is less arithmetic."""

from dataclasses import replace

from upfold.ir.graph import Graph, Node, joined_labels
from upfold.ir.known_sizes import is_pointwise
from upfold.ir.ops.convolution import Convolution
from upfold.ir.reweight import compose_pointwise

# For a whole graph, a few seconds' worth. A small file could otherwise ask for hours.
_MOST_PRODUCTS = 1 << 33


def merge_pointwise(graph: Graph) -> Graph:
    uses, products_left = graph.use_counts(), _MOST_PRODUCTS
    nodes: dict[str, Node] = {}
    for node in graph.nodes:
        before = nodes.get(node.inputs[0])
        if before and uses[before.output] == 1:
            match before.op, node.op:
                case Convolution() as first, Convolution() as second if _is_cheaper_merged(first, second):
                    products_left -= first.weight.size * second.out_channels
                    if products_left >= 0 and (op := compose_pointwise(first, second)):
                        del nodes[before.output]
                        node = Node(op, before.inputs, node.output, joined_labels(before.labels, node.labels))
        nodes[node.output] = node
    return replace(graph, nodes=tuple(nodes.values()))


def _is_cheaper_merged(first: Convolution, second: Convolution) -> bool:
    return (
        all(op.groups == 1 and is_pointwise(op) and not op.integer for op in (first, second))
        and first.out_channels
        == second.in_channels  # or it is a faulty model, which shape inference will report
        and first.in_channels * second.out_channels < first.weight.size + second.weight.size
    )
