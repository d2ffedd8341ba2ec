"""Reading a model file and the tensors in it."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from math import prod
from pathlib import Path

import numpy as np

from upfold.frontends.onnx.external import Stretch, data_folders, is_external, locate
from upfold.frontends.onnx.schema import GraphProto, ModelProto, NodeProto, TensorProto
from upfold.frontends.refusals import Malformed
from upfold.frontends.source import Source, read_source
from upfold.support.errors import Error
from upfold.support.lazy import cached_property, importing
from upfold.support.limits import MOST_NODES, Budget, check_limit
from upfold.support.types import Array, DType

STANDARD_DOMAINS = ("", "ai.onnx")
WITH_BODIES = ("If", "Loop", "Scan", "SequenceMap")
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
# A type's name holds its width, as in FLOAT8E4M3FN.
_BITS = {
    code: int(digits[0])
    if (digits := re.search("[0-9]+", name))
    else {"FLOAT": 32, "DOUBLE": 64}.get(name, 8)
    for name, code in TensorProto.DataType.items()
    if code != TensorProto.UNDEFINED
}
MOST_AXES = 64  # as in NumPy
_HARMLESS_BYTES = 1 << 24


@dataclass(frozen=True)
class ModelFile:
    model: ModelProto
    opset: int  # 0 if the model names none for the standard operators
    path: Path | None
    like_onnxruntime: bool = False  # whether nodes mean what that makes of them, not what is specified
    # External data is looked for and read once: its files may be replaced while the model is in use.
    _places: dict[tuple[object, ...], Stretch] = field(default_factory=dict, repr=False)
    _data: dict[Stretch, bytes] = field(default_factory=dict, repr=False)

    @cached_property
    def folders(self) -> list[Path]:
        """Where external data may lie."""
        return data_folders(self.path) if self.path else []

    def locate(self, tensor: TensorProto) -> Stretch:
        size = byte_count(tensor)
        key = (size, *((entry.key, entry.value) for entry in tensor.external_data))
        if key not in self._places:
            self._places[key] = locate(tensor, self.folders, size)
        return self._places[key]

    def external_data(self, tensor: TensorProto) -> bytes:
        if (place := self.locate(tensor)) not in self._data:
            try:
                self._data[place] = place.read()
            except OSError as error:
                raise _unreadable(tensor, str(error)) from None
        return self._data[place]

    def arrays(self, tensors: Collection[TensorProto], budget: Budget) -> list[Array]:
        """Their values, which keep no part of the model alive. Other files are counted before any is read."""
        budget.store(sum(self.locate(tensor).length for tensor in tensors if is_external(tensor)))
        arrays = []
        for tensor in tensors:
            size, external = byte_count(tensor), self.external_data(tensor) if is_external(tensor) else None
            try:
                arrays.append(_array(tensor, external))
            except (ValueError, TypeError, KeyError, OverflowError) as error:
                raise error if isinstance(error, Error) else _unreadable(tensor, str(error)) from None
            budget.store(size if external is None else 0)
        return arrays


def byte_count(tensor: TensorProto) -> int:
    """What its type and shape ask for."""
    if tensor.data_type not in _BITS:
        raise _unreadable(tensor, f"its type, {tensor.data_type}, is unknown")
    if len(shape := tensor.dims[:]) > MOST_AXES:
        raise _unreadable(tensor, f"it has {len(shape)} axes")
    if shape and min(shape) < 0:
        raise _unreadable(tensor, f"its shape {shape} has a negative size")
    return -(-prod(shape) * _BITS[tensor.data_type] // 8)


def check_filled(tensor: TensorProto) -> None:
    """Refuses a large shape that has far too few values behind it, without reading them."""
    # A listed number of one byte stands for at most eight.
    if (needed := byte_count(tensor)) > _HARMLESS_BYTES and needed > 8 * tensor.ByteSize():
        raise _unreadable(tensor, f"it has too few values for its shape {tensor.dims}")


def _array(tensor: TensorProto, external: bytes | None) -> Array:
    if tensor.data_type not in _USUAL_TYPES:
        return _unusual_array(tensor, external)
    dtype, listing = _USUAL_TYPES[tensor.data_type]
    if raw := tensor.raw_data if external is None else external:
        return np.frombuffer(raw, dtype).reshape(tensor.dims[:])
    listed = "<u2" if dtype == "<f2" else dtype  # float16 is listed by its bits
    return np.array(getattr(tensor, listing), listed).view(dtype).reshape(tensor.dims[:])


def _unusual_array(tensor: TensorProto, external: bytes | None) -> Array:
    with importing("onnx"):
        import onnx

    if external is not None:
        tensor = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=external)
    check_filled(tensor)  # some versions of onnx make up what is missing
    return onnx.numpy_helper.to_array(tensor)


def _unreadable(tensor: TensorProto, reason: str) -> Malformed:
    return Malformed(f"cannot read tensor {tensor.name!r}: {reason}")


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [graph for a in node.attribute for graph in (*a.graphs, *[a.g] * a.HasField("g"))]


def read_model(source: Source) -> ModelFile:
    contents = read_source(source)
    what = contents.what
    try:
        model = ModelProto.FromString(contents.data)
    except Exception:  # protobuf's implementations each raise their own
        raise Error(f"{what} is not an ONNX model, or is cut short") from None
    check_limit("nodes", len(model.graph.node), MOST_NODES)
    versions = [entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS]
    if not model.graph.output or not model.opset_import:
        raise Error(f"{what} is not an ONNX model, or is cut short: it has no outputs or no operator set")
    return ModelFile(model, max(versions, default=0), contents.path)
