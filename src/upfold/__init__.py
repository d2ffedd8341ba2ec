"""Fast convolutional networks from Python, on SIMD kernels generated at run time."""

from typing import TYPE_CHECKING

from upfold import reference
from upfold.api.functions import conv, conv_transpose, depthwise_conv, upsample
from upfold.api.layers import Conv, ConvTranspose, DepthwiseConv, Upsample
from upfold.api.loading import load
from upfold.api.model import Model
from upfold.backends.cpu import get_num_threads, set_num_threads
from upfold.ir.expr.activations import Clamp, LeakyRelu
from upfold.ir.quantization import Quantization
from upfold.pieces.stream import Stream
from upfold.runtime.devices import Device, devices
from upfold.support.errors import Error, FallbackWarning
from upfold.support.lazy import importing

if TYPE_CHECKING:
    from upfold.integrations.onnxruntime import InferenceSession as InferenceSession
    from upfold.integrations.onnxruntime import patch_onnxruntime as patch_onnxruntime
else:

    def __getattr__(name: str) -> object:
        """These two import ONNX Runtime, which is optional and slow to import."""
        if name not in ("InferenceSession", "patch_onnxruntime"):
            raise AttributeError(f"module 'upfold' has no attribute {name!r}")
        with importing("onnxruntime"):
            from upfold.integrations import onnxruntime

        return getattr(onnxruntime, name)


__version__ = "0.1.0"

__all__ = [
    "Clamp",
    "Conv",
    "ConvTranspose",
    "DepthwiseConv",
    "Device",
    "Error",
    "FallbackWarning",
    "LeakyRelu",
    "Model",
    "Quantization",
    "Stream",
    "Upsample",
    "conv",
    "conv_transpose",
    "depthwise_conv",
    "devices",
    "get_num_threads",
    "load",
    "reference",
    "set_num_threads",
    "upsample",
]
