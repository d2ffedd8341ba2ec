"""The ONNX importer."""

from upfold.frontends.onnx.cut import cut_graph
from upfold.frontends.onnx.file import read_model
from upfold.frontends.onnx.importer import import_cut, import_network
from upfold.frontends.onnx.signature import declares_ranks

__all__ = ["cut_graph", "declares_ranks", "import_cut", "import_network", "read_model"]
