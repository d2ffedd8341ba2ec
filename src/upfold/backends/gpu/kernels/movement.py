"""Kernels that move values: copies, changes of order, padding and depth to space."""

from functools import lru_cache

from upfold.backends.axes import NCHW, C, N, X
from upfold.backends.gpu.codegen.builder import Builder
from upfold.backends.gpu.codegen.memory import Memory
from upfold.backends.gpu.codegen.values import Term, Value, as_value
from upfold.backends.gpu.executable import Kernel
from upfold.backends.gpu.kernels.elements import each_element
from upfold.backends.gpu.kernels.resample import repeat_padding
from upfold.backends.gpu.kernels.tensors import Finish, Position, Tensor, moved
from upfold.backends.gpu.target import Target
from upfold.backends.placement import Copy
from upfold.ir.dims import symbol
from upfold.ir.ops.depth_to_space import DepthToSpace
from upfold.ir.ops.map import Map
from upfold.ir.ops.pad import Pad
from upfold.support.types import MAX_RANK

# Enough channels for a whole 32-byte sector of float32.
_RELAYOUT_CHANNELS = 8
# The shape, with an element's bytes as its last axis, and then each end's offset and strides.
BYTE_COPY_SIZES = [symbol(f"number {i}") for i in range(3 * MAX_RANK + 5)]


def elementwise(op: Map, finish: Finish, source: Tensor) -> str:
    each_element(finish, source.read)
    return "elementwise"


def copy(op: Copy, finish: Finish, source: Tensor) -> str:
    output, channels = finish.output, source.channels
    if not source.is_ordered or source.order == output.order or not channels or channels == 1:
        each_element(finish, source.read)
        return "copy" if source.is_ordered else "strided copy"
    # Neighbouring work-items take neighbouring pixels, and each a few channels.
    lanes = next(n for n in (_RELAYOUT_CHANNELS, 4, 7, 6, 5, 3, 2, 1) if channels % n == 0)
    n, z, y, block, x = output.k.work_items([*output.extent[N:X], channels // lanes, output.extent[X]])
    position = (n, z, y, x, block * lanes)
    output.write(position, source.read(position, lanes))
    return "to NHWC" if source.order == NCHW else "to NCHW"


@lru_cache(maxsize=8)
def byte_copy(target: Target) -> Kernel:
    """For a caller's views, which need not be aligned. Memory 0 goes to memory 1."""
    k, rank = Builder(target, wide=True), MAX_RANK + 1
    source, output = Memory.bound(k, 0, "uint8"), Memory.bound(k, 1, "uint8", writes=True)
    numbers = list(map(k.size, BYTE_COPY_SIZES))
    place = k.work_items(numbers[:rank])

    def offset(start: Term, *strides: Term) -> Term:
        return sum((index * stride for index, stride in zip(place, strides, strict=True)), start)

    output.store(offset(*numbers[2 * rank + 1 :]), source.load(offset(*numbers[rank : 2 * rank + 1])))
    return k.finish("strided copy")


def pad(op: Pad, finish: Finish, source: Tensor) -> str:
    if op.mode not in ("constant", "empty"):
        return repeat_padding(op, finish, source)
    k = source.k
    before = {source.axes[axis]: k.size(op.pads[axis][0]) for axis in op.axes}

    def make(position: Position, count: int) -> list[Value]:
        origin = moved(position, {axis: position[axis] - amount for axis, amount in before.items()})
        exists = k.check(source.holds(origin, list(before)))
        return source.read(origin, count, exists, op.value)

    each_element(finish, make, by_channels=C not in before)
    return "pad"


def depth_to_space(op: DepthToSpace, finish: Finish, source: Tensor) -> str:
    spatial, channels = source.axes[2:], finish.output.extent[C]

    def make(position: Position, count: int) -> list[Value]:
        phase: Term = 0
        for axis in spatial:
            phase = phase * op.block + as_value(position[axis]) % op.block
        phases = op.block ** len(spatial)
        channel = position[C] * phases + phase if op.channel_major else phase * channels + position[C]
        pixel: dict[int, Term] = {axis: as_value(position[axis]) // op.block for axis in spatial}
        return source.read(moved(position, {**pixel, C: channel}), count)

    each_element(finish, make, by_channels=not op.channel_major)
    return "depth to space"
