"""Spreads the channels of (batch, channels, *spatial) pixels over blocks of pixels."""

from dataclasses import dataclass

from upfold.ir.access import Access, Follows, Reach, Whole
from upfold.ir.conditions import Requirements
from upfold.ir.dims import Dims
from upfold.ir.ops.base import Op
from upfold.ir.values import Type, Value
from upfold.support.types import Array


@dataclass(frozen=True)
class DepthToSpace(Op):
    """Input channels are (*position, channel), or (channel, *position) if `channel_major`."""

    block: int
    channel_major: bool = False
    moves = True
    channels_first = True

    def infer(self, require: Requirements, *inputs: Value) -> list[Type]:
        batch, channels, *sizes = inputs[0].shape
        positions = self.block ** len(sizes)
        message = "{} channels cannot be spread over blocks of {} positions"
        require.equal(channels % positions, 0, message, channels, positions)
        return [Type(inputs[0].dtype, (batch, channels // positions, *(size * self.block for size in sizes)))]

    def access(self, *shapes: Dims) -> list[Access]:
        spatial = (Follows(axis, Reach(divisor=self.block)) for axis in range(2, len(shapes[0])))
        return [(Follows(0), Whole("it takes the axis as its channels"), *spatial)]

    def evaluate(self, *arrays: Array) -> list[Array]:
        batch, channels, *sizes = arrays[0].shape
        count, block = len(sizes), self.block
        depth, blocks = channels // block**count, [block] * count
        x = arrays[0].reshape(batch, *([depth, *blocks] if self.channel_major else [*blocks, depth]), *sizes)
        channel, first = (1, 2) if self.channel_major else (1 + count, 1)
        pairs = [axis for i in range(count) for axis in (2 + count + i, first + i)]
        return [x.transpose(0, channel, *pairs).reshape(batch, depth, *(size * block for size in sizes))]
