"""Reading a model file and the tensors in it."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from upfold.errors import Error
from upfold.ops.base import Array

STANDARD_DOMAINS = ("", "ai.onnx")
_OLDEST_OPSET = 7  # broadcasting had other rules before


@dataclass(frozen=True)
class ModelFile:
    model: onnx.ModelProto
    opset: int
    folder: Path | None  # where external data lies; None for a model given as bytes

    def array(self, tensor: onnx.TensorProto) -> Array:
        """The tensor's values, which keep no part of the model alive."""
        external = tensor.data_location == onnx.TensorProto.EXTERNAL
        if external and self.folder is None:
            raise Error(f"tensor {tensor.name!r} lies in another file: load the model from its path")
        shape = tensor.dims[:]
        if shape and min(shape) < 0:
            raise Error(f"tensor {tensor.name!r} has a negative size in its shape {shape}")
        try:
            if tensor.data_type == onnx.TensorProto.FLOAT and not external and (raw := tensor.raw_data):
                return np.frombuffer(raw, "<f4").reshape(shape)  # the usual case, at a third of the cost
            # onnx itself refuses external data outside the folder.
            return numpy_helper.to_array(tensor, str(self.folder))
        except (ValueError, TypeError, KeyError, OSError, onnx.checker.ValidationError) as error:
            raise Error(f"cannot read tensor {tensor.name!r}: {error}") from None


def read_model(source: str | os.PathLike[str] | bytes) -> ModelFile:
    if isinstance(source, bytes | bytearray | memoryview):
        data, folder, what = bytes(source), None, "the data given"
    elif not isinstance(source, str | os.PathLike):
        raise Error(f"source must be a path or bytes, got {type(source).__name__}")
    else:
        path = Path(source)
        folder, what = path.absolute().parent, repr(str(path))
        try:
            data = path.read_bytes()
        except OSError as error:
            raise Error(f"cannot read {what}: {error.strerror}") from None
    if data.startswith(b"version https://git-lfs"):
        raise Error(f"{what} is a Git LFS pointer, not a model: fetch the file with `git lfs pull`")
    try:
        model = onnx.ModelProto.FromString(data)
    except Exception:  # protobuf's implementations each raise their own
        raise Error(f"{what} is not an ONNX model, or is cut short") from None
    versions = [entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS]
    if not model.graph.output or not model.opset_import:
        raise Error(f"{what} is not an ONNX model, or is cut short: it has no outputs or no operator set")
    opset = max(versions, default=_OLDEST_OPSET)
    if opset < _OLDEST_OPSET:
        raise Error(f"{what} uses ONNX opset {opset}; the oldest that upfold reads is {_OLDEST_OPSET}")
    return ModelFile(model, opset, folder)
