"""ONNX's message types, without importing the `onnx` package.

That import takes half a second, longer than loading a model and running it. So only the module that protobuf
generated is run. Protobuf keeps one class for each message, so a later import gets the same ones.
"""

from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from typing import TYPE_CHECKING

__all__ = ["AttributeProto", "GraphProto", "ModelProto", "NodeProto", "TensorProto", "TypeProto"]

if TYPE_CHECKING:
    from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, TypeProto
else:
    _spec = PathFinder.find_spec("onnx.onnx_ml_pb2", find_spec("onnx").submodule_search_locations)
    _spec.loader.exec_module(_generated := module_from_spec(_spec))
    globals().update({name: getattr(_generated, name) for name in __all__})
