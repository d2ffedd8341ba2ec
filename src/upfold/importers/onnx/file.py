"""Reading a model file and the tensors in it."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from upfold.errors import Error
from upfold.importers.onnx.schema import GraphProto, ModelProto, NodeProto, TensorProto
from upfold.importers.source import Source, read_source
from upfold.ops.base import Array, DType

STANDARD_DOMAINS = ("", "ai.onnx")
# The types that a run-time tensor may have. Only ConvInteger makes int32 besides.
TENSOR_TYPES: dict[int, DType] = {
    TensorProto.FLOAT: "float32",
    TensorProto.FLOAT16: "float16",
    TensorProto.UINT8: "uint8",
    TensorProto.INT8: "int8",
}
_USUAL_TYPES: dict[int, tuple[str, str]] = {
    TensorProto.FLOAT: ("<f4", "float_data"),
    TensorProto.INT64: ("<i8", "int64_data"),
    TensorProto.INT32: ("<i4", "int32_data"),
    TensorProto.UINT8: ("u1", "int32_data"),
    TensorProto.INT8: ("i1", "int32_data"),
    TensorProto.FLOAT16: ("<f2", "int32_data"),
}
_ANY_OPSET = 13


@dataclass(frozen=True)
class ModelFile:
    model: ModelProto
    opset: int
    folder: Path | None  # where external data lies; None for a model given as bytes

    def array(self, tensor: TensorProto) -> Array:
        """The tensor's values, which keep no part of the model alive."""
        external = tensor.data_location == TensorProto.EXTERNAL
        if external and self.folder is None:
            raise Error(f"tensor {tensor.name!r} lies in another file: load the model from its path")
        shape = tensor.dims[:]
        if shape and min(shape) < 0:
            raise Error(f"tensor {tensor.name!r} has a negative size in its shape {shape}")
        try:
            if tensor.data_type in _USUAL_TYPES and not external:
                dtype, field = _USUAL_TYPES[tensor.data_type]
                if raw := tensor.raw_data:
                    return np.frombuffer(raw, dtype).reshape(shape)
                listed = "<u2" if dtype == "<f2" else dtype  # float16 is listed by its bits
                return np.array(getattr(tensor, field), listed).view(dtype).reshape(shape)
            return self._unusual_array(tensor)
        except (ValueError, TypeError, KeyError, OSError, OverflowError) as error:
            raise Error(f"cannot read tensor {tensor.name!r}: {error}") from None

    def check_external_data(self) -> None:
        """For a model whose weights someone else will read."""
        for tensor in _all_tensors(self.model.graph):
            if tensor.data_location != TensorProto.EXTERNAL:
                continue
            if self.folder is None:
                raise Error(f"tensor {tensor.name!r} lies in another file: load the model from its path")
            for entry in tensor.external_data:
                place = os.path.normpath(entry.value)
                if entry.key == "location" and (os.path.isabs(place) or place.split(os.sep)[0] == os.pardir):
                    raise Error(f"tensor {tensor.name!r} lies outside the model's folder, in {entry.value!r}")

    def _unusual_array(self, tensor: TensorProto) -> Array:
        import onnx

        try:
            # onnx itself refuses external data outside the folder.
            return onnx.numpy_helper.to_array(
                onnx.TensorProto.FromString(tensor.SerializeToString()), str(self.folder)
            )
        except onnx.checker.ValidationError as error:
            raise ValueError(error) from None


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [graph for a in node.attribute for graph in (*a.graphs, *[a.g] * a.HasField("g"))]


def _all_tensors(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        yield from (tensor for attribute in node.attribute for tensor in (attribute.t, *attribute.tensors))
        for inner in subgraphs(node):
            yield from _all_tensors(inner)


def read_model(source: Source) -> ModelFile:
    contents = read_source(source)
    what = contents.what
    try:
        model = ModelProto.FromString(contents.data)
    except Exception:  # protobuf's implementations each raise their own
        raise Error(f"{what} is not an ONNX model, or is cut short") from None
    versions = [entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS]
    if not model.graph.output or not model.opset_import:
        raise Error(f"{what} is not an ONNX model, or is cut short: it has no outputs or no operator set")
    # A model may use only other domains' operators.
    return ModelFile(model, max(versions, default=_ANY_OPSET), contents.folder)


def element_code(dtype: np.dtype[Any]) -> int:
    """ONNX's number for the type of a tensor that upfold makes."""
    return next((code for code, name in TENSOR_TYPES.items() if name == dtype), TensorProto.INT32)
