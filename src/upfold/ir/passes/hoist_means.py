"""Take a mean over pixels before a pointwise convolution instead of after it.

In a squeeze-and-excitation block the gate is then ready before the convolution runs, and can be applied in
its store: the large tensor is written once instead of written twice and read twice.

Such a mean errs as much as one pixel does, where the pixels' errors would have averaged out. That is harmless
in a gate on those very pixels, but not in a statistic, so no other mean is moved.
"""

from upfold.ir.graph import Graph, Node
from upfold.ir.ops.base import Op
from upfold.ir.ops.conv import Conv, Filter
from upfold.ir.ops.reduce import Reduce
from upfold.ir.passes.base import Rewriter, filter_of, graph_pass
from upfold.ir.passes.reweight import may_be_exact
from upfold.ir.values import Value


@graph_pass()
def hoist_means(graph: Graph) -> Graph:
    b, producers = Rewriter(graph), graph.producers()
    convolved = {node.inputs[0] for node in graph.nodes if isinstance(node.op, Conv)}

    def rule(node: Node) -> Value | None:
        x, y = node.inputs[0], node.outputs[0]
        is_gate = y in convolved and b.uses[y] == 1 and b.uses[x] > 1
        if not (is_gate and (conv := filter_of(producers.get(x))) and _commute(conv, node.op)):
            return None
        producer = producers.pop(x)  # once only, since each copy packs the weights again
        mean = b.add(node.op, producer.inputs[0], dtype="float32")
        b.labels = producer.labels
        return b.conv(mean, conv)

    return b.run(rule)


def _commute(conv: Filter, reader: Op) -> bool:
    return (
        reader == Reduce("mean", tuple(range(2, conv.weight.ndim)))
        and conv.op.is_pointwise
        and conv.finite
        and not conv.integer
        and conv.in_channels <= conv.out_channels
        and not may_be_exact(conv)
    )
