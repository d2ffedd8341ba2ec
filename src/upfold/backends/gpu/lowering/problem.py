"""A convolution as its methods see it, and what they have in common."""

from dataclasses import dataclass
from typing import Protocol

from upfold.backends.gpu.executable import Kernel
from upfold.backends.gpu.kernels.tensors import Setting
from upfold.backends.gpu.kernels.windows import Geometry
from upfold.backends.gpu.target import Target
from upfold.ir.graph import Node
from upfold.ir.ops.conv import Filter
from upfold.support.types import DType


@dataclass(frozen=True)
class Problem:
    """Nothing in it depends on the input's size, so one method and one packing of the weights serve all."""

    op: Geometry
    dtype: DType  # the input's
    planar: bool
    may_round: bool  # whether tensor cores may round float32 operands: to float16, or to a pair of parts
    target: Target
    wide: bool

    @property
    def signature(self) -> str:
        """The same for problems that differ only in their weights and padding."""
        op = self.op
        windows = [(window.kernel, window.stride, window.dilation) for window in op.windows]
        channels = (op.in_channels, op.out_channels, op.groups)
        return f"{'transposed' if op.transposed else 'plain'} {windows} {channels} {self.dtype} {self.planar}"


class Method(Protocol):
    @property
    def name(self) -> str:
        """Tells it from the problem's other methods."""

    def kernels(self, setting: Setting, node: Node, conv: Filter) -> list[Kernel]:
        """For large inputs, and perhaps another for small ones."""
