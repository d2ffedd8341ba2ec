"""Converters for operators that move values without changing them."""

from dataclasses import replace

from upfold.frontends.axes import positive_axes, positive_axis
from upfold.frontends.tflite.elementwise import check_same_scale
from upfold.frontends.tflite.operation import Operation
from upfold.frontends.tflite.tensor import Tensor
from upfold.frontends.tflite.windows import picture
from upfold.frontends.unsigned import held_offset
from upfold.ir import quantized
from upfold.ir.builder import Builder
from upfold.ir.composites import shaping
from upfold.ir.dims import Dims, Size, equal, product
from upfold.ir.ops.base import with_item
from upfold.ir.ops.depth_to_space import DepthToSpace
from upfold.ir.ops.map import broadcast_shapes
from upfold.ir.ops.pad import Pad
from upfold.ir.ops.resize import Resize, ResizeAxis
from upfold.ir.values import Value, constant
from upfold.support.errors import Error, Unsupported
from upfold.support.types import MAX_RANK

Pads = tuple[tuple[Size, Size], ...]


def shape_of(b: Builder, op: Operation) -> Value:
    return constant(op.value(0).shape, op.output.position_type)


def rank_of(b: Builder, op: Operation) -> Value:
    return constant(op.value(0).rank, "int32")


def broadcast_args(b: Builder, op: Operation) -> Value:
    shapes = [op.sizes(index, "a shape") for index in (0, 1)]
    aligned = [(*[1] * (max(map(len, shapes)) - len(shape)), *shape) for shape in shapes]
    return constant(broadcast_shapes(b.require, aligned), op.output.position_type)


def reshape(b: Builder, op: Operation) -> Value:
    x, shape = op.operand(0), list[Size](op.options.integers(0))
    if op.has(1) and op.value(1).rank == 1 and (op.tensor(1).dtype == "int32" or not shape):
        shape = op.sizes(1, "a shape")
    elif shape == [0]:  # old files write a scalar so
        shape = []
    if shape.count(-1) == 1 and (rest := -product(shape)) != 0:
        shape[shape.index(-1)] = product(x.shape) // rest
    return _as_upsampling(b, op, tuple(shape)) or b.reshape(x, shape)


def _as_upsampling(b: Builder, op: Operation, shape: Dims) -> Value | None:
    """Keras repeats pixels by tiling a new axis and merging it. As a resize, that can be folded and split."""
    if not (tiling := op.maker(0)) or tiling.name != "TILE" or not 3 <= len(shape) <= MAX_RANK:
        return None
    x, tiled = tiling.value(0), op.value(0).shape
    if x.is_known or x.rank != len(shape) + 1 or x.dtype not in ("float32", "float16", "uint8"):
        return None
    for axis in range(1, len(shape) - 1):
        factor, source = tiled[axis + 1], (*tiled[: axis + 1], *tiled[axis + 2 :])
        merges = shape == with_item(source, axis, source[axis] * factor) and 0 not in shape
        if merges and x.shape == with_item(tiled, axis + 1, 1) and isinstance(factor, int):
            x = b.to_channels_first(b.reshape(x, source))
            return b.to_channels_last(_repeated(b, x, axis + 1, factor))
    return None


def _repeated(b: Builder, x: Value, axis: int, factor: int) -> Value:
    """One resize serves all axes."""
    resizing = Resize("nearest", (None,) * x.rank, "asymmetric", "floor")
    before = b.producer(x)
    earlier = before.op if before and isinstance(before.op, Resize) else None
    if before and earlier and replace(earlier, axes=resizing.axes) == resizing and not earlier.axes[axis]:
        x, resizing = before.inputs[0], earlier
    return b.add(replace(resizing, axes=with_item(resizing.axes, axis, ResizeAxis(factor))), x)


def squeeze(b: Builder, op: Operation) -> Value:
    x = op.operand(0)
    if not (axes := [positive_axis(axis, x.rank) for axis in op.options.integers(0)]):
        role = "whether an axis is dropped"
        axes = [axis for axis, size in enumerate(x.shape) if op.scope.fixed(equal(size, 1), role)]
    return shaping.squeeze(b, x, axes)


def expand_dims(b: Builder, op: Operation) -> Value:
    x = op.operand(0)
    return shaping.unsqueeze(b, x, [op.axis(1, x.rank + 1)])


def transpose(b: Builder, op: Operation) -> Value:
    x = op.operand(0)
    return b.transpose(x, positive_axes(op.integers(1, "an order", x.rank), x.rank))


def reverse(b: Builder, op: Operation) -> Value:
    x = op.operand(0)
    return shaping.flip(b, x, positive_axes(op.integers(1, "axes"), x.rank))


def tile(b: Builder, op: Operation) -> Value:
    x = op.operand(0)
    return shaping.tile(b, x, op.sizes(1, "multiples", x.rank))


def broadcast_to(b: Builder, op: Operation) -> Value:
    x, shape = op.operand(0), op.sizes(1, "a shape")
    if len(shape) < x.rank:
        raise Error(f"cannot broadcast {x.shape} to {tuple(shape)}")
    return b.broadcast(x, shape)


def fill(b: Builder, op: Operation) -> Value:
    return b.broadcast(b.reshape(op.operand(1), ()), op.sizes(0, "a shape"))


def zeros_like(b: Builder, op: Operation) -> Value:
    dtype = "float32" if op.output.quantization else op.output.dtype
    return b.broadcast(constant(0, dtype), op.value(0).shape)


def concatenation(b: Builder, op: Operation) -> Value:
    def part(index: int) -> Value:
        if op.tensor(index).quantization == op.output.quantization:
            return op.operand(index)
        if not op.output.eight_bit:
            return quantized.quantize(b, op.real(index), op.output.encoding).value
        return quantized.requantize(b, op.quantized(index), op.output.encoding).value

    if op.options.integer(1, "b"):  # LiteRT either refuses it or leaves it out
        raise Unsupported("a fused activation")
    parts = list(map(part, range(op.input_count or 1)))
    return b.concat(parts, positive_axis(op.options.integer(0), _common_rank(parts)))


def pack(b: Builder, op: Operation) -> Value:
    parts = list(map(op.operand, range(op.input_count or 1)))
    axis = positive_axis(op.options.integer(1), _common_rank(parts) + 1)
    op.check_count_option(len(parts))
    check_same_scale(op, *range(len(parts)))
    return shaping.stack(b, parts, axis)


def pad(b: Builder, op: Operation) -> Value:
    x, source = op.operand(0), op.tensor(0)
    check_same_scale(op, 0)
    value: float = held_zero(source)
    if op.has(2):
        given = op.array(2, "a value")
        if given.size != 1 or given.dtype != source.dtype:
            raise Error(f"it must pad with one {source.dtype} value, got {given.size} of {given.dtype}")
        check_same_scale(op, 2)
        value = op.operand(2).array.item()
    return padded(b, x, read_pads(b, op, 1, x.rank), value)


def padded(b: Builder, x: Value, pads: Pads, value: float = 0) -> Value:
    """Negative amounts crop."""
    padding = Pad(pads, value=value)
    return b.add(padding, x) if padding.axes else x


def mirror_pad(b: Builder, op: Operation) -> Value:
    x, repeats_edge = op.operand(0), op.options.integer(0, "b") != 0
    pads = read_pads(b, op, 1, x.rank)
    for amounts, size in zip(pads, x.shape, strict=True):
        for amount in amounts:
            message = (
                f"its padding must be {'at most' if repeats_edge else 'less than'} each size of shape {{}}"
            )
            b.require.at_least(size + repeats_edge, amount + 1, message, x.shape)
    if not repeats_edge:
        return b.add(Pad(pads, "reflect"), x)
    for axis in Pad(pads).axes:
        before, after = pads[axis]
        ends = b.slice(x, axis, before - 1, before, -1), b.slice(x, axis, x.shape[axis] - 1, after, -1)
        x = b.concat([ends[0], x, ends[1]], axis)
    return x


def depth_to_space(b: Builder, op: Operation) -> Value:
    x = b.to_channels_first(picture(op.operand(0)))
    return b.to_channels_last(b.add(DepthToSpace(_block(op)), x))


def space_to_depth(b: Builder, op: Operation) -> Value:
    x = b.to_channels_first(picture(op.operand(0)))
    return b.to_channels_last(shaping.space_to_depth(b, x, _block(op)))


def held_zero(tensor: Tensor) -> int:
    """The value that stands for zero in the graph."""
    return tensor.encoding.zero if tensor.quantization else held_offset(tensor.dtype)


def read_pads(b: Builder, op: Operation, index: int, axes: int) -> Pads:
    amounts = op.sizes(index, "padding", 2 * axes)
    for amount in amounts:
        b.require.at_least(amount, 0, "padding must not be negative, got {}", tuple(amounts))
    return tuple(zip(amounts[::2], amounts[1::2], strict=True))


def _block(op: Operation) -> int:
    if (block := op.options.integer(0)) < 1:
        raise Error(f"its block size must be at least 1, got {block}")
    return block


def _common_rank(parts: list[Value]) -> int:
    if any(x.rank != parts[0].rank for x in parts):
        raise Error(f"cannot join shapes {', '.join(str(x.shape) for x in parts)}")
    return parts[0].rank
