"""A convolution as its methods see it, and what they have in common."""

from dataclasses import dataclass
from typing import Protocol

from upfold.backends.gpu.executable import Kernel
from upfold.backends.gpu.kernels.matrix import Floats
from upfold.backends.gpu.kernels.tensors import Setting
from upfold.backends.gpu.kernels.windows import Geometry
from upfold.backends.gpu.target import Target
from upfold.ir.graph import Node
from upfold.ir.ops.conv import Filter
from upfold.support.types import DType


@dataclass(frozen=True)
class Problem:
    """The input's size only guides the choice: every method serves all sizes."""

    op: Geometry
    dtype: DType  # the input's
    planar: bool
    floats: Floats  # unless "whole", tensor cores may also round weights to the input's two bytes
    target: Target
    wide: bool
    epilogue: int  # instructions for each output
    pixels: int  # of the output, in all pictures
    width: int  # of the output

    @property
    def signature(self) -> str:
        """The same for problems that differ only in their weights and padding, and a little in size."""
        op = self.op
        windows = [(window.kernel, window.stride, window.dilation) for window in op.windows]
        channels = (op.in_channels, op.out_channels, op.groups)
        kind, data = "transposed" if op.transposed else "plain", (self.dtype, self.floats, self.planar)
        return f"{kind} {windows} {channels} {data} {self.epilogue} 2^{self.pixels.bit_length()}"


class Method(Protocol):
    @property
    def name(self) -> str:
        """Tells it from the problem's other methods."""

    def kernel(self, setting: Setting, node: Node, conv: Filter) -> Kernel: ...
