"""Windows that may overlap, as a view."""

from dataclasses import dataclass
from typing import cast

from numpy.lib.stride_tricks import as_strided

from upfold.ir.access import Access, Follows
from upfold.ir.conditions import Requirements
from upfold.ir.dims import Dims
from upfold.ir.ops.base import Op, with_item
from upfold.ir.ops.view import Strided, View
from upfold.ir.ops.window import Window
from upfold.ir.values import Type, Value
from upfold.support.types import Array, Shape


@dataclass(frozen=True)
class Frames(View):
    """`axis` comes to count the frames, and a new axis after it their samples. The window has no padding."""

    axis: int
    window: Window

    def infer(self, require: Requirements, *inputs: Value) -> list[Type]:
        (x,), axis = inputs, self.axis
        count = self.window.output_size(require, x.shape[axis])
        return [Type(x.dtype, (*x.shape[:axis], count, self.window.kernel, *x.shape[axis + 1 :]))]

    def access(self, *shapes: Dims) -> list[Access]:
        (shape,), axis = shapes, self.axis
        kept = [Follows(old + (old > axis)) for old in range(len(shape))]
        return [with_item(kept, axis, Follows(axis, self.window.reach(shape[axis])))]

    def evaluate(self, *arrays: Array) -> list[Array]:
        (x,) = arrays
        ((_, shape),) = self.infer(Requirements(), Value("float32", x.shape))
        strides = self.strided(x.shape, Strided(0, x.strides)).strides
        return [as_strided(x, cast(Shape, shape), cast(Shape, strides), writeable=False)]

    def for_stream(self, shape: Dims, axis: int) -> Op:
        return Frames(axis, self.window.unpadded()) if axis == self.axis else self

    @property
    def stream_padding(self) -> int:
        return 0

    def strided(self, shape: Dims, source: Strided) -> Strided:
        strides, axis = source.strides, self.axis
        steps = (strides[axis] * self.window.stride, strides[axis] * self.window.dilation)
        return Strided(source.offset, (*strides[:axis], *steps, *strides[axis + 1 :]))
