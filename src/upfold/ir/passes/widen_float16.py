"""Keep the tensors inside a float16 model in float32, in which a square or a sum does not overflow."""

from collections import defaultdict
from dataclasses import replace

from upfold.ir.graph import Graph
from upfold.ir.ops.convolution import Convolution
from upfold.ir.ops.elementwise import Elementwise
from upfold.ir.ops.pooling import Pool, Reduce


def widen_float16(graph: Graph, narrow_products: bool) -> Graph:
    """With `narrow_products`, what a convolution reads stays float16, since the device is faster so."""
    if "float16" not in graph.dtypes.values():
        return graph
    pending = [*graph.inputs, *graph.outputs, *graph.constants]
    tied = defaultdict(list)  # an operator that only moves values cannot change their type
    for node in graph.nodes:
        match node.op:
            case Convolution():
                pending += node.inputs[:1] if narrow_products else ()
            case Elementwise() | Pool("mean") | Reduce("mean"):
                pass
            case _:
                for name in node.inputs:
                    tied[name].append(node.output)
                    tied[node.output].append(name)
    kept = set()
    while pending:
        kept.add(name := pending.pop())
        pending += tied.pop(name, ())
    dtypes = {name: dtype for name, dtype in graph.dtypes.items() if dtype != "float16" or name in kept}
    return replace(graph, dtypes=dtypes)
