"""ONNX's own inference of types and shapes."""

from upfold.frontends.onnx.file import WITH_BODIES, subgraphs
from upfold.frontends.onnx.handover import check_expanded_size
from upfold.frontends.onnx.schema import GraphProto, ModelProto
from upfold.support.lazy import importing

_MOST_JOINED = 1000
_PASSING_VALUES = frozenset(
    {"Add", "Cast", "Concat", "Gather", "Mul", "Slice", "Squeeze", "Sub", "Unsqueeze"}
)


def with_inferred_types(model: ModelProto, follow_values: bool = False) -> ModelProto:
    """The model as it came if ONNX finds a fault, which is then left for whoever needs that part."""
    with importing("onnx"):
        import onnx

    check_expanded_size(model)
    follow_values = follow_values and not model.functions and _values_stay_short(model.graph, {})
    try:
        return onnx.shape_inference.infer_shapes(model.SerializeToString(), data_prop=follow_values)
    except Exception:  # its C++ exceptions arrive as many of Python's
        return model


def _values_stay_short(graph: GraphProto, parts: dict[str, int]) -> bool:
    """ONNX holds each value that it follows, and a Concat may double them. `parts` counts those joined."""
    for node in graph.node:
        if node.op_type in WITH_BODIES and not all(
            _values_stay_short(inner, parts) for inner in subgraphs(node)
        ):
            return False
        if node.op_type in _PASSING_VALUES:
            counts = [parts.get(name, 1) for name in node.input]
            count = sum(counts) if node.op_type == "Concat" else max(counts, default=1)
            if count > _MOST_JOINED:
                return False
            parts |= dict.fromkeys(node.output, count)
    return True
