"""Converters for operators that move values without changing them."""

from math import prod

import numpy as np

from upfold.frontends.axes import positive_axes
from upfold.support.errors import Unsupported
from upfold.frontends.tflite.builder import Builder
from upfold.frontends.tflite.elementwise import check_same_scale, requantized
from upfold.frontends.tflite.file import SourceOperator
from upfold.frontends.tflite.value import Value, file_axes, graph_shape
from upfold.frontends.tflite.windows import picture
from upfold.ir.ops.movement import DepthToSpace, Pad
from upfold.support.errors import Error
from upfold.support.types import Shape


def without_axes(shape: Shape, axes: list[int]) -> Shape:
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def densify(builder: Builder, operator: SourceOperator) -> Value:
    return builder.input(operator, 0)  # a sparse constant is filled in when it is read


def shape_of(builder: Builder, operator: SourceOperator) -> Value:
    like = builder.output_type(operator)
    if like.dtype not in (np.int32, np.int64):
        raise Error(f"its output must be int32 or int64, got {like.dtype}")
    return Value.constant(np.array(builder.input(operator, 0).shape, like.dtype))


def reshape(builder: Builder, operator: SourceOperator) -> Value:
    x = builder.input(operator, 0)
    sizes, given = list(operator.options.integers(0)), operator.has_input(1) and builder.input(operator, 1)
    if given and given.rank == 1 and (given.dtype == np.int32 or not sizes):
        sizes = given.integers("a shape")
    if sizes.count(-1) == 1 and (rest := -prod(sizes)) > 0 and prod(x.shape) % rest == 0:
        sizes[sizes.index(-1)] = prod(x.shape) // rest
    return builder.reshape(x, () if sizes == [0] else tuple(sizes))  # old files write a scalar so


def squeeze(builder: Builder, operator: SourceOperator) -> Value:
    x = builder.input(operator, 0)
    axes = positive_axes(list(operator.options.integers(0)), x.rank)
    return builder.reshape(x, without_axes(x.shape, axes) if axes else tuple(n for n in x.shape if n != 1))


def expand_dims(builder: Builder, operator: SourceOperator) -> Value:
    x = builder.input(operator, 0)
    [axis] = positive_axes(builder.input(operator, 1).integers("an axis", 1), x.rank + 1)
    return _with_unit_axis(builder, x, axis)


def concatenation(builder: Builder, operator: SourceOperator) -> Value:
    if operator.options.integer(1, "b"):  # LiteRT either refuses it or leaves it out
        raise Unsupported("a fused activation")
    parts, like = _all_inputs(builder, operator), builder.output_type(operator)
    [axis] = positive_axes([operator.options.integer(0)], parts[0].rank)
    parts = [x if x.quantization == like.quantization else requantized(builder, x, like) for x in parts]
    return builder.concatenate(parts, axis)


def pack(builder: Builder, operator: SourceOperator) -> Value:
    parts = _all_inputs(builder, operator)
    [axis] = positive_axes([operator.options.integer(1)], parts[0].rank + 1)
    _check_count_option(operator, len(parts))
    check_same_scale(builder.output_type(operator), *parts)
    return builder.concatenate([_with_unit_axis(builder, x, axis) for x in parts], axis)


def unpack(builder: Builder, operator: SourceOperator) -> list[Value]:
    x = builder.input(operator, 0)
    [axis] = positive_axes([operator.options.integer(1)], x.rank)
    _check_count_option(operator, len(operator.outputs))
    parts = equal_parts(builder, x, axis, len(operator.outputs))
    return [builder.reshape(part, without_axes(x.shape, [axis])) for part in parts]


def split(builder: Builder, operator: SourceOperator) -> list[Value]:
    x = builder.input(operator, 1)
    [axis] = positive_axes(builder.input(operator, 0).integers("an axis", 1), x.rank)
    _check_count_option(operator, len(operator.outputs))
    return equal_parts(builder, x, axis, len(operator.outputs))


def equal_parts(builder: Builder, x: Value, axis: int, count: int) -> list[Value]:
    size, left_over = divmod(x.shape[axis], count)
    if left_over:
        raise Error(f"axis {axis} of shape {x.shape} cannot be split into {count} equal parts")
    whole = [range(n) for n in x.shape]
    return [
        builder.crop(x, [*whole[:axis], range(part * size, (part + 1) * size), *whole[axis + 1 :]])
        for part in range(count)
    ]


def slice_by_size(builder: Builder, operator: SourceOperator) -> Value:
    x = builder.input(operator, 0)
    starts, sizes = (builder.input(operator, index).integers("bounds", x.rank) for index in (1, 2))
    ranges = []
    for start, size, limit in zip(starts, sizes, x.shape, strict=True):
        ranges.append(range(start, limit if size == -1 else start + size))
        if not 0 <= start <= ranges[-1].stop <= limit:
            raise Error(f"a slice of size {sizes} from {starts} does not lie within shape {x.shape}")
    return builder.crop(x, ranges)


def strided_slice(builder: Builder, operator: SourceOperator) -> Value:
    from_start, to_end, ellipsis, new_axes, dropped = (operator.options.integer(field) for field in range(5))
    if ellipsis or new_axes or operator.options.integer(5, "B"):
        raise Unsupported("an ellipsis, new axes or relative ends")
    x, starts = builder.input(operator, 0), builder.input(operator, 1).integers("bounds")
    stops, steps = (builder.input(operator, index).integers("bounds", len(starts)) for index in (2, 3))
    if set(steps) - {1}:
        raise Unsupported("a stride other than 1")
    if len(starts) > x.rank:
        raise Error(f"it has bounds for {len(starts)} axes, but an input of shape {x.shape}")
    ranges = [range(size) for size in x.shape]
    gone = [axis for axis in range(len(starts)) if dropped >> axis & 1]
    for axis, (start, stop) in enumerate(zip(starts, stops, strict=True)):
        rest = slice(None if from_start >> axis & 1 else start, None if to_end >> axis & 1 else stop)
        kept = ranges[axis][rest.start :][:1] if axis in gone else ranges[axis][rest]
        ranges[axis] = range(kept.start, kept.start + len(kept))
    part = builder.crop(x, ranges)
    return builder.reshape(part, without_axes(part.shape, gone))


def pad(builder: Builder, operator: SourceOperator) -> Value:
    x = builder.input(operator, 0)
    check_same_scale(builder.output_type(operator), x)
    value = float(x.encoding.zero if x.quantization else x.offset)
    if operator.has_input(2):
        given = builder.input(operator, 2)
        if given.known("a value").size != 1 or given.dtype != x.dtype:
            raise Error(f"it must pad with one {x.dtype} value, got {given.dtype} of shape {given.shape}")
        check_same_scale(x, given)
        value = float(given.stored_values().item())
    return builder.emit(Pad(_pads(builder, operator, x), value=value), [x], x)


def mirror_pad(builder: Builder, operator: SourceOperator) -> Value:
    if operator.options.integer(0, "b"):
        raise Unsupported("mode SYMMETRIC")
    x = builder.input(operator, 0)
    pads = _pads(builder, operator, x)
    if any(max(amounts) >= size for amounts, size in zip(pads, graph_shape(x.shape), strict=True)):
        raise Error(f"its padding must be less than each size of shape {x.shape}")
    return builder.emit(Pad(pads, "reflect"), [x], x)


def depth_to_space(builder: Builder, operator: SourceOperator) -> Value:
    x, block = picture(builder.input(operator, 0)), operator.options.integer(0)
    if block < 1:
        raise Error(f"its block size must be at least 1, got {block}")
    return builder.emit(DepthToSpace(block), [x], x)


def _pads(builder: Builder, operator: SourceOperator, x: Value) -> tuple[tuple[int, int], ...]:
    amounts = builder.input(operator, 1).integers("padding", 2 * x.rank)
    if min(amounts, default=0) < 0:
        raise Error(f"padding must not be negative, got {amounts}")
    return tuple((amounts[2 * axis], amounts[2 * axis + 1]) for axis in file_axes(x.rank))


def _check_count_option(operator: SourceOperator, count: int) -> None:
    if (stated := operator.options.integer(0)) != count:
        raise Error(f"its options say {stated} parts, but it has {count}")


def _all_inputs(builder: Builder, operator: SourceOperator) -> list[Value]:
    return [builder.input(operator, index) for index in range(len(operator.inputs) or 1)]


def _with_unit_axis(builder: Builder, x: Value, axis: int) -> Value:
    return builder.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))
