"""Take a mean over pixels before a pointwise convolution instead of after it.

In a squeeze-and-excitation block the gate is then ready before the convolution runs, and can be applied in
its store: the large tensor is written once instead of written twice and read twice. The
mean is small, and is kept in float32.
"""

from dataclasses import replace

from upfold.graph.graph import Graph, Node
from upfold.graph.known_sizes import is_pointwise
from upfold.graph.names import FreshNames
from upfold.ops.convolution import Convolution
from upfold.ops.pooling import Reduce


def hoist_means(graph: Graph) -> Graph:
    producers = graph.producers()
    fresh = FreshNames.for_graph(graph)
    nodes = []
    for node in graph.nodes:
        producer = producers.get(node.inputs[0])
        if producer and _commute(producer, node):
            del producers[producer.output]  # once only, since each copy packs the weights again
            mean = Node(node.op, producer.inputs, fresh(node.output), node.labels)
            nodes += [mean, Node(producer.op, (mean.output,), node.output, producer.labels)]
        else:
            nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def _commute(producer: Node, reader: Node) -> bool:
    match producer.op, reader.op:
        case Convolution(integer=False) as op, Reduce("mean", axes):
            return (
                len(axes) == len(op.windows)
                and is_pointwise(op)
                and op.finite
                and op.in_channels <= op.out_channels
            )
    return False
