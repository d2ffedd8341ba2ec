"""Stands in for ONNX Runtime's session in programs that were written for it."""

try:
    import onnxruntime  # noqa: F401 - only for the note
except ModuleNotFoundError as error:
    error.add_note("Install upfold's onnxruntime extra, or pip install onnxruntime.")
    raise

from upfold.integrations.onnxruntime.session import InferenceSession, patch_onnxruntime

__all__ = ["InferenceSession", "patch_onnxruntime"]
