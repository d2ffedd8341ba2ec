"""Kernels that move values: copies, changes of order, constant padding and depth to space."""

from upfold.backends.axes import C, N, X
from upfold.backends.gpu.codegen.values import Term, Value, as_value, number, select
from upfold.backends.gpu.kernels.elements import each_element
from upfold.backends.gpu.kernels.tensors import Finish, Position, Tensor, moved
from upfold.ir.ops.movement import DepthToSpace, Pad

# Enough channels for a whole 32-byte sector of float32.
_RELAYOUT_CHANNELS = 8


def copy(source: Tensor, finish: Finish) -> None:
    each_element(finish, source.read)


def relayout(source: Tensor, output: Tensor) -> None:
    """Neighbouring work-items take neighbouring pixels, and each a few channels."""
    lanes = next(n for n in (_RELAYOUT_CHANNELS, 4, 7, 6, 5, 3, 2, 1) if output.channels % n == 0)
    extent = output.extent
    n, z, y, block, x = output.k.work_items([*extent[N:X], output.channels // lanes, extent[X]])
    position = (n, z, y, x, block * lanes)
    output.write(position, source.read(position, lanes))


def pad(op: Pad, source: Tensor, finish: Finish) -> None:
    k = source.k
    before = {axis: pads[0] for axis, pads in zip(source.axes, op.pads, strict=True) if any(pads)}

    def make(position: Position, count: int) -> list[Value]:
        origin = moved(position, {axis: position[axis] - amount for axis, amount in before.items()})
        exists = k.check(source.holds(origin, list(before)))
        values = source.read(origin, count, exists)
        return [k.let(select(exists, value.to("float"), number(op.value))) for value in values]

    each_element(finish, make, by_channels=C not in before)


def depth_to_space(op: DepthToSpace, source: Tensor, finish: Finish) -> None:
    spatial, channels = source.axes[2:], finish.output.channels

    def make(position: Position, count: int) -> list[Value]:
        phase: Term = 0
        for axis in spatial:
            phase = phase * op.block + as_value(position[axis]) % op.block
        phases = op.block ** len(spatial)
        channel = position[C] * phases + phase if op.channel_major else phase * channels + position[C]
        pixel: dict[int, Term] = {axis: as_value(position[axis]) // op.block for axis in spatial}
        return source.read(moved(position, {**pixel, C: channel}), count)

    each_element(finish, make, by_channels=not op.channel_major)
