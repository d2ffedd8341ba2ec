"""Keep the tensors inside a float16 model in float32, in which a square or a sum does not overflow."""

from dataclasses import replace

from upfold.ir.graph import Graph
from upfold.ir.ops.conv import Conv
from upfold.ir.ops.resize import Resize
from upfold.ir.passes.base import Pass, graph_pass, substituted, tied_to


def widen_float16(narrow_products: bool) -> Pass:
    """With `narrow_products`, what a convolution reads stays float16, since the device is faster so."""

    @graph_pass()
    def widen(graph: Graph) -> Graph:
        narrow = [y for node in graph.nodes for y in node.outputs if y.dtype == "float16"]
        if not narrow:
            return graph
        pending = [*graph.inputs, *graph.outputs]
        # An operator that only moves values keeps their type.
        moves = [node for node in graph.nodes if node.op.picks or isinstance(node.op, Resize)]
        pending += [x for node in moves for x in node.inputs if x.is_known]
        pending += [node.inputs[0] for node in graph.nodes if narrow_products and isinstance(node.op, Conv)]
        kept = tied_to(pending, moves)
        wide = {value: replace(value, dtype="float32") for value in narrow if value not in kept}
        return replace(graph, nodes=tuple(substituted(node, wide) for node in graph.nodes))

    return widen
