"""The ONNX importer."""

from upfold.importers.onnx.convert import import_onnx

__all__ = ["import_onnx"]
