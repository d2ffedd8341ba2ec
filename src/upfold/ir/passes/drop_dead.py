"""Drop the nodes and constants that no output depends on."""

from upfold.ir.graph import Graph


def drop_dead(graph: Graph) -> Graph:
    needed = set(graph.outputs)
    kept = []
    for node in reversed(graph.nodes):
        if node.output in needed:
            needed.update(node.inputs)
            kept.append(node)
    constants = {name: array for name, array in graph.constants.items() if name in needed}
    typed = needed.union(graph.inputs)
    dtypes = {name: dtype for name, dtype in graph.dtypes.items() if name in typed}
    return Graph(graph.inputs, graph.outputs, tuple(reversed(kept)), constants, dtypes)
