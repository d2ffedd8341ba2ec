"""The TFLite importer."""

from upfold.importers.tflite.convert import import_tflite

__all__ = ["import_tflite"]
