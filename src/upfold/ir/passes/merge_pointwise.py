"""Merge two pointwise convolutions with nothing between them, where one is less arithmetic."""

from upfold.ir.graph import Graph, Node
from upfold.ir.ops.conv import Filter
from upfold.ir.passes.base import Rewriter, filter_of, graph_pass
from upfold.ir.passes.reweight import compose_pointwise
from upfold.ir.values import Value

# For a whole graph, a few seconds' worth. A small file could otherwise ask for hours.
_MOST_PRODUCTS = 1 << 33


@graph_pass()
def merge_pointwise(graph: Graph) -> Graph:
    b, products_left = Rewriter(graph), _MOST_PRODUCTS

    def rule(node: Node) -> Value | None:
        nonlocal products_left
        before = b.feeder(node.inputs[0])
        if (
            before
            and (first := filter_of(before))
            and (second := filter_of(node))
            and _is_cheaper(first, second)
        ):
            products_left -= first.weight.size * second.out_channels
            if products_left >= 0 and (merged := compose_pointwise(first, second)):
                b.merge_labels(before.labels)
                return b.conv(before.inputs[0], merged)
        return None

    return b.run(rule)


def _is_cheaper(first: Filter, second: Filter) -> bool:
    return (
        all(conv.op.groups == 1 and conv.op.is_pointwise and not conv.integer for conv in (first, second))
        and first.in_channels * second.out_channels < first.weight.size + second.weight.size
    )
