"""The ONNX importer."""

from upfold.importers.onnx.convert import import_cut
from upfold.importers.onnx.cut import cut_graph
from upfold.importers.onnx.file import read_model
from upfold.importers.onnx.signature import declares_ranks

__all__ = ["cut_graph", "declares_ranks", "import_cut", "read_model"]
