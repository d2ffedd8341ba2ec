"""Take a mean over pixels before a pointwise convolution instead of after it.

In a squeeze-and-excitation block the gate is then ready before the convolution runs, and can be applied in
its store: the large tensor is written once instead of written twice and read twice.

Such a mean errs as much as one pixel does, where the pixels' errors would have averaged out. That is harmless
in a gate on those very pixels, but not in a statistic, so no other mean is moved.
"""

from dataclasses import replace

from upfold.ir.graph import Graph, Node
from upfold.ir.known_sizes import is_pointwise
from upfold.ir.names import FreshNames
from upfold.ir.ops.convolution import Convolution
from upfold.ir.ops.pooling import Reduce
from upfold.ir.reweight import may_be_exact


def hoist_means(graph: Graph) -> Graph:
    producers = graph.producers()
    fresh = FreshNames.for_graph(graph)
    uses = graph.use_counts()
    convolved = {node.inputs[0] for node in graph.nodes if isinstance(node.op, Convolution)}
    nodes = []
    for node in graph.nodes:
        producer = producers.get(node.inputs[0])
        is_gate = node.output in convolved and uses[node.output] == 1 and uses[node.inputs[0]] > 1
        if producer and is_gate and _commute(producer, node):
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
                and not may_be_exact(op)
            )
    return False
