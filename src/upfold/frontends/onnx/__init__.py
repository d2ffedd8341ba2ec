"""The ONNX importer."""

from upfold.frontends.onnx.convert import import_cut
from upfold.frontends.onnx.cut import cut_graph
from upfold.frontends.onnx.file import read_model
from upfold.frontends.onnx.signature import declares_ranks

__all__ = ["cut_graph", "declares_ranks", "import_cut", "read_model"]
