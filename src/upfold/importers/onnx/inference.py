"""ONNX's own inference of types and shapes."""

from upfold.importers.onnx.handover import check_expanded_size
from upfold.importers.onnx.schema import ModelProto


def with_inferred_types(model: ModelProto, follow_values: bool = False) -> ModelProto:
    """The model as it came if ONNX finds a fault, which is then left for whoever needs that part."""
    import onnx

    check_expanded_size(model)
    try:
        return onnx.shape_inference.infer_shapes(model.SerializeToString(), data_prop=follow_values)
    except Exception:  # its C++ exceptions arrive as many of Python's
        return model
