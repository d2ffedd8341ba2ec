"""ONNX's message types, without importing the `onnx` package.

That import can take most of a second, several times as long as loading a model. So the types are built from
the schema that the package ships, in a pool of their own, and the package waits for a model that needs it.
"""

import ast
import copyreg
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from google.protobuf import descriptor_pool, message_factory

__all__ = [
    "AttributeProto",
    "FunctionProto",
    "GraphProto",
    "ModelProto",
    "NodeProto",
    "SparseTensorProto",
    "TensorProto",
    "TypeProto",
]


def _message_types() -> list[Any]:
    package = find_spec("onnx")
    assert package is not None and package.origin is not None
    generated = ast.parse(Path(package.origin).with_name("onnx_ml_pb2.py").read_bytes())
    literals = (node.value for node in ast.walk(generated) if isinstance(node, ast.Constant))
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(max((value for value in literals if isinstance(value, bytes)), key=len))
    types = [message_factory.GetMessageClass(pool.FindMessageTypeByName(f"onnx.{name}")) for name in __all__]
    for kind in types:  # pickle cannot find them by their module
        copyreg.pickle(kind, lambda it: (_parse, (it.DESCRIPTOR.name, it.SerializeToString())))
    return types


def _parse(name: str, data: bytes) -> Any:
    return globals()[name].FromString(data)


if TYPE_CHECKING:
    from onnx import (
        AttributeProto,
        FunctionProto,
        GraphProto,
        ModelProto,
        NodeProto,
        SparseTensorProto,
        TensorProto,
        TypeProto,
    )
else:
    (
        AttributeProto,
        FunctionProto,
        GraphProto,
        ModelProto,
        NodeProto,
        SparseTensorProto,
        TensorProto,
        TypeProto,
    ) = _message_types()
