"""ONNX's own inference of types and shapes, and what must be checked before its native code sees a model."""

from collections.abc import Iterable
from contextlib import suppress

from upfold.frontends.onnx.file import WITH_BODIES, import_onnx, subgraphs
from upfold.frontends.onnx.schema import GraphProto, ModelProto, NodeProto
from upfold.frontends.refusals import Malformed
from upfold.support.limits import MOST_NESTING, MOST_NODES, check_limit


def inferred_graph(model: ModelProto) -> GraphProto:
    """The graph as it came if ONNX finds a fault, which is then left for whoever needs that part."""
    infer_shapes = import_onnx().shape_inference.infer_shapes
    with suppress(Exception):  # its C++ exceptions arrive as many of Python's
        model = infer_shapes(model)
    return model.graph


def expanded_nodes(model: ModelProto, nodes: Iterable[NodeProto]) -> list[NodeProto]:
    """With those of subgraphs and of each call of a function, by which a few lines can make any size."""
    functions: dict[tuple[str, str], list[NodeProto]] = {}
    for function in model.functions:  # overloads count together
        functions.setdefault((function.domain, function.name), []).extend(function.node)
    found: list[tuple[NodeProto, tuple[object, ...]]] = [(node, ()) for node in nodes]
    for node, callers in found:
        key = node.domain, node.op_type
        if key in functions or node.domain or node.op_type in WITH_BODIES:
            if key in functions and key in callers:
                raise Malformed(f"function {node.op_type!r} calls itself")
            found += [(inner, (*callers, key)) for inner in functions.get(key, ())]
            found += [(inner, (*callers, None)) for graph in subgraphs(node) for inner in graph.node]
            check_limit("or more nodes with those of subgraphs and functions", len(found), MOST_NODES)
            check_limit("or more levels of functions and subgraphs", len(found[-1][1]), MOST_NESTING)
    return [node for node, _ in found]
