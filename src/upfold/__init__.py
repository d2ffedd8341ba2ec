"""Fast convolutional networks from Python, on SIMD kernels generated at run time."""

from upfold import reference
from upfold.backends.cpu import get_num_threads, set_num_threads
from upfold.errors import Error
from upfold.expr.activations import Clamp, LeakyRelu
from upfold.functions import conv, conv_transpose, depthwise_conv, upsample
from upfold.hardware import Device, devices
from upfold.layers import Conv, ConvTranspose, DepthwiseConv, Upsample
from upfold.model import Model, load
from upfold.ops.quantization import Quantization
from upfold.pieces.stream import Stream

__version__ = "0.1.0"

__all__ = [
    "Clamp",
    "Conv",
    "ConvTranspose",
    "DepthwiseConv",
    "Device",
    "Error",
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
