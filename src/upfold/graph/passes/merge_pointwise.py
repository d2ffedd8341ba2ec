"""Merge two pointwise convolutions with nothing between them, where one is less arithmetic."""

from dataclasses import replace

from upfold.graph.graph import Graph, Node, joined_labels
from upfold.graph.known_sizes import is_pointwise
from upfold.graph.reweight import compose_pointwise
from upfold.ops.base import Op
from upfold.ops.convolution import Convolution


def merge_pointwise(graph: Graph) -> Graph:
    uses = graph.use_counts()
    nodes: dict[str, Node] = {}
    for node in graph.nodes:
        before = nodes.get(node.inputs[0])
        if before and uses[before.output] == 1 and (op := _merged(before.op, node.op)):
            node = Node(op, before.inputs, node.output, joined_labels(before.labels, node.labels))
        nodes[node.output] = node
    return replace(graph, nodes=tuple(nodes.values()))


def _merged(first: Op, second: Op) -> Convolution | None:
    if not (isinstance(first, Convolution) and isinstance(second, Convolution)):
        return None
    if not all(op.groups == 1 and is_pointwise(op) and not op.integer for op in (first, second)):
        return None
    if first.out_channels != second.in_channels:
        return None  # a faulty model, which shape inference will report
    if first.in_channels * second.out_channels >= first.weight.size + second.weight.size:
        return None
    return compose_pointwise(first, second)
