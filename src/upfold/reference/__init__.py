"""Naive definitions of the four operators, to check fast results against.

Floats of any width give float64. 8-bit arrays give the very bits that a layer must.

They take the same keywords as the fast functions. On purpose they share no code with them, and they
check their arguments only lightly.
"""

from upfold.reference.convolution import conv, conv_transpose, depthwise_conv
from upfold.reference.resize import upsample

__all__ = ["conv", "conv_transpose", "depthwise_conv", "upsample"]
