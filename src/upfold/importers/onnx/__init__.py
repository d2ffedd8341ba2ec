"""The ONNX importer."""

from upfold.importers.onnx.convert import import_cut
from upfold.importers.onnx.cut import cut_graph
from upfold.importers.onnx.file import read_model

__all__ = ["cut_graph", "import_cut", "read_model"]
