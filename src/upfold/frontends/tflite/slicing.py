"""Converters for operators that take parts of a tensor, or replace one."""

from collections.abc import Sequence

from upfold.frontends.axes import positive_axis
from upfold.frontends.tflite.operation import Operation
from upfold.ir.builder import Builder
from upfold.ir.composites import indexing, positions, shaping
from upfold.ir.dims import Size, maximum, minimum
from upfold.ir.expr import functions
from upfold.ir.values import Value, constant
from upfold.support.errors import Error, Unsupported


def unpack(b: Builder, op: Operation) -> list[Value]:
    x = op.operand(0)
    axis = positive_axis(op.options.integer(1), x.rank)
    return [shaping.squeeze(b, part, [axis]) for part in _parts(b, op, x, axis, [1] * op.output_count)]


def split(b: Builder, op: Operation) -> list[Value]:
    x = op.operand(1)
    axis = op.axis(0, x.rank)
    return _parts(b, op, x, axis, [x.shape[axis] // op.output_count] * op.output_count)


def split_by_sizes(b: Builder, op: Operation) -> list[Value]:
    x, sizes = op.operand(0), op.sizes(1, "sizes", op.output_count)
    axis = op.axis(2, x.rank)
    if -1 in sizes:
        sizes[sizes.index(-1)] = x.shape[axis] - sum(sizes) - 1
    return _parts(b, op, x, axis, sizes)


def slice_by_size(b: Builder, op: Operation) -> Value:
    x = op.operand(0)
    for axis, count in enumerate(op.sizes(2, "bounds", x.rank)):
        if op.value(1).is_known:
            start = op.sizes(1, "bounds", x.rank)[axis]
            x = b.slice(x, axis, start, x.shape[axis] - start if count == -1 else count)
        elif count == -1:
            raise Unsupported("sizes computed at run time")
        else:
            x = indexing.take(b, x, _run_from(b, _start(b, op, 1, axis), count), axis, from_end=False)
    return x


def strided_slice(b: Builder, op: Operation) -> Value:
    from_start, to_end, ellipsis, new_axes, dropped = map(op.options.integer, range(5))
    if op.options.integer(5, "B"):
        raise Unsupported("relative ends")
    x, starts = op.operand(0), op.sizes(1, "bounds")
    stops, steps = op.sizes(2, "bounds", len(starts)), op.integers(3, "strides", len(starts))
    entries = range(len(starts))
    skipped = x.rank - sum(not (ellipsis | new_axes) >> entry & 1 for entry in entries)
    if skipped < 0 or ellipsis.bit_count() > 1 or (ellipsis | new_axes) >> len(starts):
        raise Error(f"its masks and its bounds for {len(starts)} axes do not suit shape {x.shape}")
    axis = 0
    for entry, step in enumerate(steps):
        start, stop = None if from_start >> entry & 1 else starts[entry], stops[entry]
        if ellipsis >> entry & 1:
            axis += skipped
        elif new_axes >> entry & 1:
            x, axis = shaping.unsqueeze(b, x, [axis]), axis + 1
        elif not dropped >> entry & 1:
            x = shaping.index_range(b, x, axis, start, None if to_end >> entry & 1 else stop, step)
            axis += 1
        elif step > 0:
            index = shaping.from_start(start or 0, x.shape[axis])
            x = shaping.squeeze(b, b.slice(x, axis, index, 1), [axis])
        else:
            raise Error(f"an axis that it drops must have a positive stride, got {step}")
    return x


def update_slice(b: Builder, op: Operation) -> Value:
    """A start is moved so that the update fits. One that depends on free sizes must fit as it is."""
    x, update = op.operand(0), op.operand(1)
    if update.rank != x.rank:
        raise Error(f"an update of shape {update.shape} does not suit shape {x.shape}")
    return _updated(b, op, x, update)


def _updated(b: Builder, op: Operation, x: Value, update: Value) -> Value:
    """Takes the first axis along which the update is smaller, and then the others within its part."""
    axis = next((axis for axis in range(x.rank) if update.shape[axis] != x.shape[axis]), None)
    if axis is None:
        return update
    start, count, spare = _start(b, op, 2, axis), update.shape[axis], x.shape[axis] - update.shape[axis]
    b.require.at_least(spare, 0, "an update of shape {} does not fit into {}", update.shape, x.shape)
    if not start.is_known:
        start = b.map(lambda start, spare: functions.clamp(start, 0, spare), start, constant(spare, "int64"))
        part = _run_from(b, start, count)
        return indexing.put_at(b, x, [part], _updated(b, op, indexing.take(b, x, part, axis), update), axis)
    first = start.array.item()
    first = minimum(maximum(first, 0), spare) if start.is_constant else first
    middle = _updated(b, op, b.slice(x, axis, first, count), update)
    return b.concat(
        [b.slice(x, axis, 0, first), middle, b.slice(x, axis, first + count, spare - first)], axis
    )


def _parts(b: Builder, op: Operation, x: Value, axis: int, sizes: Sequence[Size]) -> list[Value]:
    op.check_count_option(op.output_count)
    total = sum(sizes)
    message = "axis {} of shape {} cannot be split into {} parts that add up to {}"
    b.require.equal(total, x.shape[axis], message, axis, x.shape, len(sizes), total)
    return shaping.split(b, x, axis, sizes)


def _start(b: Builder, op: Operation, index: int, axis: int) -> Value:
    """Along one axis of the first input, as an int64 scalar."""
    starts = b.reshape(op.positions(index), (op.value(0).rank,))
    return b.cast(b.reshape(b.slice(starts, 0, axis, 1), ()), "int64")


def _run_from(b: Builder, start: Value, count: Size) -> Value:
    return positions.arange(b, start, constant(1, "int64"), count)
