"""The TFLite importer."""

from upfold.frontends.tflite.convert import import_tflite

__all__ = ["import_tflite"]
