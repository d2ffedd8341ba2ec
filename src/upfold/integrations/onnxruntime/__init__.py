"""Stands in for ONNX Runtime's session in programs that were written for it."""

try:
    import onnxruntime
except ModuleNotFoundError as error:
    error.add_note("Install upfold's onnxruntime extra, or pip install onnxruntime.")
    raise

from upfold.integrations.onnxruntime.session import InferenceSession

__all__ = ["InferenceSession", "patch_onnxruntime"]


def patch_onnxruntime() -> None:
    """Makes `onnxruntime.InferenceSession` upfold's. Call it before modules import that name."""
    onnxruntime.InferenceSession = InferenceSession
