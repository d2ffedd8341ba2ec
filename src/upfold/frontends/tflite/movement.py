"""Converters for operators that move values without changing them."""

from math import prod

import numpy as np

from upfold.frontends.axes import positive_axes
from upfold.frontends.tflite.elementwise import check_same_scale
from upfold.frontends.tflite.operation import Operation, sizes
from upfold.frontends.tflite.windows import picture
from upfold.frontends.unsigned import held_offset
from upfold.ir import quantized
from upfold.ir.builder import Builder
from upfold.ir.composites import shaping
from upfold.ir.ops.depth_to_space import DepthToSpace
from upfold.ir.ops.pad import Pad
from upfold.ir.values import Value, constant
from upfold.support.errors import Error, Unsupported


def shape_of(b: Builder, op: Operation) -> Value:
    if not op.output.wide_integer:
        raise Error(f"its output must be int32 or int64, got {op.output.dtype}")
    return constant(np.array(op.value(0).shape, op.output.dtype))


def reshape(b: Builder, op: Operation) -> Value:
    x, shape = op.operand(0), list(op.options.integers(0))
    if op.has(1) and op.value(1).rank == 1 and (op.tensor(1).dtype == "int32" or not shape):
        shape = op.integers(1, "a shape")
    if shape.count(-1) == 1 and (rest := -prod(shape)) > 0 and prod(sizes(x)) % rest == 0:
        shape[shape.index(-1)] = prod(sizes(x)) // rest
    return b.reshape(x, () if shape == [0] else shape)  # old files write a scalar so


def squeeze(b: Builder, op: Operation) -> Value:
    x = op.operand(0)
    axes = positive_axes(list(op.options.integers(0)), x.rank)
    return shaping.squeeze(b, x, axes or [axis for axis, size in enumerate(x.shape) if size == 1])


def expand_dims(b: Builder, op: Operation) -> Value:
    x = op.operand(0)
    return shaping.unsqueeze(b, x, positive_axes(op.integers(1, "an axis", 1), x.rank + 1))


def transpose(b: Builder, op: Operation) -> Value:
    x = op.operand(0)
    return b.transpose(x, positive_axes(op.integers(1, "an order", x.rank), x.rank))


def concatenation(b: Builder, op: Operation) -> Value:
    def part(index: int) -> Value:
        if op.tensor(index).quantization == op.output.quantization:
            return op.operand(index)
        return quantized.requantize(b, op.quantized(index), op.output.encoding).value

    if op.options.integer(1, "b"):  # LiteRT either refuses it or leaves it out
        raise Unsupported("a fused activation")
    parts = list(map(part, range(op.input_count or 1)))
    return b.concat(parts, *positive_axes([op.options.integer(0)], _common_rank(parts)))


def pack(b: Builder, op: Operation) -> Value:
    parts = list(map(op.operand, range(op.input_count or 1)))
    [axis] = positive_axes([op.options.integer(1)], _common_rank(parts) + 1)
    _check_count_option(op, len(parts))
    check_same_scale(op, *range(len(parts)))
    return b.concat([shaping.unsqueeze(b, x, [axis]) for x in parts], axis)


def unpack(b: Builder, op: Operation) -> list[Value]:
    x = op.operand(0)
    [axis] = positive_axes([op.options.integer(1)], x.rank)
    _check_count_option(op, op.output_count)
    return [shaping.squeeze(b, part, [axis]) for part in equal_parts(b, x, axis, op.output_count)]


def split(b: Builder, op: Operation) -> list[Value]:
    x = op.operand(1)
    [axis] = positive_axes(op.integers(0, "an axis", 1), x.rank)
    _check_count_option(op, op.output_count)
    return equal_parts(b, x, axis, op.output_count)


def equal_parts(b: Builder, x: Value, axis: int, count: int) -> list[Value]:
    size, left_over = divmod(sizes(x)[axis], count)
    if left_over:
        raise Error(f"axis {axis} of shape {x.shape} cannot be split into {count} equal parts")
    return [b.slice(x, axis, part * size, size) for part in range(count)]


def slice_by_size(b: Builder, op: Operation) -> Value:
    x = op.operand(0)
    starts, counts = (op.integers(index, "bounds", x.rank) for index in (1, 2))
    for axis, (start, count) in enumerate(zip(starts, counts, strict=True)):
        x = b.slice(x, axis, start, x.shape[axis] - start if count == -1 else count)
    return x


def strided_slice(b: Builder, op: Operation) -> Value:
    from_start, to_end, ellipsis, new_axes, dropped = map(op.options.integer, range(5))
    if ellipsis or new_axes or op.options.integer(5, "B"):
        raise Unsupported("an ellipsis, new axes or relative ends")
    x, starts = op.operand(0), op.integers(1, "bounds")
    stops, steps = (op.integers(index, "bounds", len(starts)) for index in (2, 3))
    if len(starts) > x.rank:
        raise Error(f"it has bounds for {len(starts)} axes, but an input of shape {x.shape}")
    gone = [axis for axis in range(len(starts)) if dropped >> axis & 1]
    for axis, step in enumerate(steps):
        start = None if from_start >> axis & 1 else starts[axis]
        if axis not in gone:
            x = shaping.index_range(b, x, axis, start, None if to_end >> axis & 1 else stops[axis], step)
        elif step > 0:
            x = b.slice(x, axis, range(sizes(x)[axis])[start:].start, 1)
        else:
            raise Error(f"an axis that it drops must have a positive stride, got {step}")
    return shaping.squeeze(b, x, gone)


def pad(b: Builder, op: Operation) -> Value:
    x, source = op.operand(0), op.tensor(0)
    check_same_scale(op, 0)
    value = source.encoding.zero if source.quantization else held_offset(source.dtype)
    if op.has(2):
        given = op.array(2, "a value")
        if given.size != 1 or given.dtype != source.dtype:
            raise Error(f"it must pad with one {source.dtype} value, got {given.size} of {given.dtype}")
        check_same_scale(op, 2)
        value = op.operand(2).array.item()
    return b.add(Pad(_pads(op, x), value=float(value)), x)


def mirror_pad(b: Builder, op: Operation) -> Value:
    if op.options.integer(0, "b"):
        raise Unsupported("mode SYMMETRIC")
    x = op.operand(0)
    pads = _pads(op, x)
    if any(max(amounts) >= size for amounts, size in zip(pads, sizes(x), strict=True)):
        raise Error(f"its padding must be less than each size of shape {x.shape}")
    return b.add(Pad(pads, "reflect"), x)


def depth_to_space(b: Builder, op: Operation) -> Value:
    x, block = picture(op.operand(0)), op.options.integer(0)
    if block < 1:
        raise Error(f"its block size must be at least 1, got {block}")
    return b.to_channels_last(b.add(DepthToSpace(block), b.to_channels_first(x)))


def _pads(op: Operation, x: Value) -> tuple[tuple[int, int], ...]:
    amounts = op.integers(1, "padding", 2 * x.rank)
    if min(amounts, default=0) < 0:
        raise Error(f"padding must not be negative, got {amounts}")
    return tuple(zip(amounts[::2], amounts[1::2], strict=True))


def _check_count_option(op: Operation, count: int) -> None:
    if (stated := op.options.integer(0)) != count:
        raise Error(f"its options say {stated} parts, but it has {count}")


def _common_rank(parts: list[Value]) -> int:
    if any(x.rank != parts[0].rank for x in parts):
        raise Error(f"cannot join shapes {', '.join(str(x.shape) for x in parts)}")
    return parts[0].rank
