"""Reading a model file and the tensors in it."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any, cast

import numpy as np

from upfold.frontends.external_data import Request, Stretch, data_folders, locate
from upfold.frontends.onnx.external import is_external, request_for
from upfold.frontends.onnx.lifted import Places, lift, lifted_values, listing_message
from upfold.frontends.onnx.schema import GraphProto, ModelProto, NodeProto, TensorProto
from upfold.frontends.refusals import Malformed
from upfold.frontends.source import Contents, Source, read_source
from upfold.support.errors import Error, OutOfMemory
from upfold.support.integers import ceil_div
from upfold.support.lazy import cached_property, importing
from upfold.support.limits import MOST_NODES, Budget, check_limit
from upfold.support.recipes import derive, is_setting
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
# Each with the field that lists its values. The onnx package knows the others, but is slow to import.
_USUAL_TYPES: dict[int, tuple[str, str]] = {
    TensorProto.FLOAT: ("<f4", "float_data"),
    TensorProto.DOUBLE: ("<f8", "double_data"),
    TensorProto.INT64: ("<i8", "int64_data"),
    TensorProto.INT32: ("<i4", "int32_data"),
    TensorProto.UINT8: ("u1", "int32_data"),
    TensorProto.INT8: ("i1", "int32_data"),
    TensorProto.BOOL: ("?", "int32_data"),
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
    contents: Contents
    small: Places = field(repr=False)  # see `lift`
    # External data is looked for and read once: its files may be replaced while the model is in use.
    external: dict[Request, Array] = field(repr=False)
    like_onnxruntime: bool = False  # whether nodes mean what that makes of them, not what is specified
    _places: dict[Request, Stretch] = field(default_factory=dict, repr=False)
    _data: dict[Stretch, Array] = field(default_factory=dict, repr=False)

    @cached_property
    def opset(self) -> int:
        """Of the standard operators, or 0. A model that only calls functions may leave it to them."""
        if not (versions := _standard_opsets(self.model)):
            return max((n for it in self.model.functions for n in _standard_opsets(it)), default=0)
        return versions[-1] if self.like_onnxruntime else max(versions)

    @cached_property
    def folders(self) -> list[Path]:
        """Where external data may lie."""
        return data_folders(self.contents.path) if self.contents.path else []

    @cached_property
    def functions(self) -> dict[tuple[str, str, str], Any]:
        """The file's own, by domain, name and overload. They cannot replace a standard operator."""
        own = (it for it in self.model.functions if it.domain not in STANDARD_DOMAINS)
        return {(it.domain, it.name, it.overload): it for it in own}

    @cached_property
    def numbered_outputs(self) -> dict[str, dict[str, int]]:
        """By operator, the main graph's tensors with their nodes' places among those that are no Constant."""
        found: dict[str, dict[str, int]] = {}
        for number, node in enumerate(it for it in self.model.graph.node if it.op_type != "Constant"):
            found.setdefault(node.op_type, {}).update(dict.fromkeys(node.output, number))
        return found

    def external_size(self, tensor: TensorProto) -> int:
        """Refuses a tensor that its file does not hold, without reading it."""
        if (
            request := request_for(tensor, byte_count(tensor))
        ) not in self.external and request not in self._places:
            self._places[request] = locate(request, self.folders)
        return request.size

    def stored(self, tensor: TensorProto) -> memoryview | None:
        """Its raw values, as a view of the model's bytes or of external data. None if only it has them."""
        if not is_external(tensor):
            return lifted_values(tensor, self.contents.data, self.small)
        if (request := request_for(tensor, byte_count(tensor))) not in self.external:
            self.external_size(tensor)
            if (place := self._places[request]) not in self._data:
                self._data[place] = place.read(request)
            self.external[request] = self._data[place]
        return self.external[request].data

    def arrays(self, tensors: Collection[TensorProto], budget: Budget) -> list[Array]:
        """Their values, which keep no protobuf alive. Other files are counted before any is read."""
        budget.store(sum(self.external_size(tensor) for tensor in tensors if is_external(tensor)))
        arrays = [self._array(it) for it in tensors]
        budget.store(sum(x.nbytes for x, it in zip(arrays, tensors, strict=True) if not is_external(it)))
        return arrays

    def _array(self, tensor: TensorProto) -> Array:
        array = _array(tensor, stored := self.stored(tensor))
        if stored is not None or is_setting(array):
            return array
        message = listing_message(tensor, self.contents.data, self.small)
        return array if message is None else derive(_listed_array, np.frombuffer(message, np.uint8))


def _standard_opsets(body: Any) -> list[int]:
    return [entry.version for entry in body.opset_import if entry.domain in STANDARD_DOMAINS]


def numpy_type(code: int) -> np.dtype[Any]:
    if code in _USUAL_TYPES:
        return np.dtype(_USUAL_TYPES[code][0])
    try:
        return cast(np.dtype[Any], import_onnx().helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise Malformed(f"the type {code} is unknown") from None


def import_onnx() -> Any:
    with importing("onnx"):
        import onnx
    return onnx


def byte_count(tensor: TensorProto) -> int:
    """What its type and shape ask for."""
    if tensor.data_type not in _BITS:
        raise _unreadable(tensor, f"its type, {tensor.data_type}, is unknown")
    return ceil_div(prod(_checked_shape(tensor)) * _BITS[tensor.data_type], 8)


def _checked_shape(tensor: TensorProto) -> list[int]:
    shape: list[int] = tensor.dims[:]
    if len(shape) > MOST_AXES:
        raise _unreadable(tensor, f"it has {len(shape)} axes")
    if shape and min(shape) < 0:
        raise _unreadable(tensor, f"its shape {shape} has a negative size")
    return shape


def check_filled(tensor: TensorProto, stored: memoryview | None) -> None:
    """Refuses a large shape that has far too few values behind it, without reading them."""
    # A listed number of one byte stands for at most eight.
    if (needed := byte_count(tensor)) > _HARMLESS_BYTES and needed > 8 * len(
        stored or ()
    ) + 8 * tensor.ByteSize():
        raise _unreadable(tensor, f"it has too few values for its shape {tensor.dims}")


def _unusual_array(data_type: int, shape: list[int], raw: Array) -> Array:
    inline = TensorProto(dims=shape, data_type=data_type, raw_data=raw.tobytes())
    return np.asarray(import_onnx().numpy_helper.to_array(inline))


def _array(tensor: TensorProto, stored: memoryview | None) -> Array:
    shape = _checked_shape(tensor)
    if tensor.data_type not in _USUAL_TYPES:
        check_filled(tensor, stored)  # some versions of onnx make up what is missing
    try:
        if tensor.data_type not in _USUAL_TYPES:
            if stored is None:
                return np.asarray(import_onnx().numpy_helper.to_array(tensor))
            return derive(_unusual_array, tensor.data_type, shape, np.frombuffer(stored, np.uint8))
        dtype, listing = _USUAL_TYPES[tensor.data_type]
        if raw := tensor.raw_data if stored is None else stored:
            return np.frombuffer(raw, dtype).reshape(shape)
        listed = "<u2" if dtype == "<f2" else dtype  # float16 is listed by its bits
        return np.array(getattr(tensor, listing), listed).view(dtype).reshape(shape)
    except OutOfMemory:
        raise
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise _unreadable(tensor, str(error)) from None


def _listed_array(message: Array) -> Array:
    return _array(TensorProto.FromString(message.tobytes()), None)


def _unreadable(tensor: TensorProto, reason: str) -> Malformed:
    return Malformed(f"cannot read tensor {tensor.name!r}: {reason}")


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [graph for a in node.attribute for graph in (*a.graphs, *[a.g] * a.HasField("g"))]


def read_model(source: Source, external: dict[Request, Array] | None = None) -> ModelFile:
    """`external` has the data that is already read, and gains the rest."""
    contents = read_source(source)
    what = contents.what
    skeleton, small = lift(contents.data)
    try:
        model = ModelProto.FromString(skeleton)
    except Exception:  # protobuf's implementations each raise their own
        raise Error(f"{what} is not an ONNX model, or is cut short") from None
    check_limit("nodes", len(model.graph.node), MOST_NODES)
    if not model.graph.output or not model.opset_import:
        raise Error(f"{what} is not an ONNX model, or is cut short: it has no outputs or no operator set")
    return ModelFile(model, contents, small, {} if external is None else external)
