"""Runs a graph in NumPy, by its operators' own `evaluate`. It is slow, and says what a graph means."""

from collections.abc import Sequence

import numpy as np

from upfold.ir.expr.evaluate import evaluate
from upfold.ir.graph import Graph
from upfold.ir.values import Value
from upfold.support.types import Array, stored_array


def interpret(graph: Graph, arrays: Sequence[Array], parameters: Sequence[int] = ()) -> list[Array]:
    sizes = graph.signature.bind([array.shape for array in arrays], parameters)
    computed = dict(zip(graph.inputs, arrays, strict=True))

    def array(value: Value) -> Array:
        return value.at(sizes) if value.is_known else computed[value]

    with np.errstate(all="ignore"):
        for node in graph.nodes:
            results = sizes.bind(node.op).evaluate(*map(array, node.inputs))
            if node.epilogue:
                results = [evaluate(node.epilogue.expr, [*results, *map(array, node.epilogue.operands)])]
            computed.update(
                (y, stored_array(result, y.dtype)) for y, result in zip(node.outputs, results, strict=True)
            )
    return list(map(array, graph.outputs))
