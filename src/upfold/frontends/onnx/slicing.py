"""Converters for Slice, Split and Gather."""

from itertools import accumulate

import numpy as np

from upfold.frontends.axes import check_size, positive_axes, positive_axis
from upfold.frontends.onnx.call import Call
from upfold.frontends.refusals import Malformed
from upfold.ir import composites
from upfold.ir.builder import Builder
from upfold.ir.dims import Size, is_natural, maximum, minimum
from upfold.ir.values import Value, constant
from upfold.support.errors import Error, Unsupported
from upfold.support.integers import ceil_div

# Exporters write "to the end" as the largest integer of either width.
ENDLESS = 2**31 - 1
_MOST_RUNS = 64  # each is a step of its own; beyond a few dozen, another runtime's one kernel is faster


def slice_(b: Builder, node: Call) -> Value:
    x = node.value()
    for axis, start, end, step in slice_bounds(node):
        if step < 0 and not is_natural(start):
            start = maximum(start, -x.shape[axis])  # unlike Python's, it stops at the first element
        endless = isinstance(end, int) and (end if step > 0 else -end) >= ENDLESS
        x = composites.index_range(b, x, axis, start, None if endless else end, step)
    return x


def slice_bounds(node: Call) -> list[tuple[int, Size, Size, int]]:
    """The axis, start, end and step of each range."""
    starts, ends, listed = node.sizes(1, "starts"), node.sizes(2, "ends"), node.indices(3, "axes")
    axes = positive_axes(list(range(len(starts))) if listed is None else listed, node.value().rank)
    steps = node.indices(4, "steps") or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise Malformed(f"starts, ends, axes and steps must be equally long, got {starts, ends, axes, steps}")
    if any(abs(step) > ENDLESS for step in steps):
        raise Unsupported("a step of more than 31 bits")
    return list(zip(axes, starts, ends, steps, strict=True))


def split(b: Builder, node: Call) -> list[Value]:
    x, count = node.value(), len(node.outputs)
    lengths = node.sizes(1, "split") if node.has_input(1) or "split" in node.attributes else []
    size = x.shape[axis := positive_axis(node.integer("axis", 0), x.rank)]
    if node.integer("num_outputs", count) != count or (lengths and "num_outputs" in node.attributes):
        raise Malformed(f"num_outputs must be its count of outputs, {count}, and cannot go with lengths")
    if not lengths and "num_outputs" in node.attributes:
        lengths = [share := ceil_div(size, count)] * (count - 1) + [size - share * (count - 1)]
    elif not lengths:
        check_size(b, size % count, 0, "an axis of size {} does not split into {} equal parts", size, count)
        lengths = [size // count] * count
    message = "the lengths {} do not split an axis of size {} into {} outputs"
    for got, wanted in ((len(lengths), count), (sum(lengths), size), *((minimum(n, 0), 0) for n in lengths)):
        check_size(b, got, wanted, message, tuple(lengths), size, count)
    return [b.slice(x, axis, end - n, n) for n, end in zip(lengths, accumulate(lengths), strict=True)]


def gather(b: Builder, node: Call) -> Value:
    x, positions = node.value(), node.constant(1, "indices", bulk=node.value().is_known)
    if positions.dtype.kind != "i":
        raise Malformed(f"indices must be signed integers, got {positions.dtype}")
    size = x.shape[axis := positive_axis(node.integer("axis", 0), x.rank)]
    b.budget.compute(positions.nbytes)  # they may stand for many more than they store
    if positions.size and isinstance(size, int) and not -size <= positions.min() <= positions.max() < size:
        raise Error(f"indices must lie in [{-size}, {size}), got {positions.min()} to {positions.max()}")
    if x.is_known:
        b.budget.compute(x.array.nbytes // max(x.array.shape[axis], 1) * positions.size)
        return constant(np.take(x.array, positions, axis), x.dtype)
    parts = [
        b.slice(x, axis, first + size * (first < 0), count, step)
        for first, count, step in _runs(positions.ravel().tolist())
    ]
    shape = (*x.shape[:axis], *positions.shape, *x.shape[axis + 1 :])
    return b.reshape(b.concat(parts or [b.slice(x, axis, 0, 0)], axis), shape)


def _runs(positions: list[int]) -> list[tuple[int, int, int]]:
    """The first, the count and the step of each stretch that is one slice."""
    runs: list[tuple[int, int, int]] = []
    for position in positions:
        first, count, step = runs[-1] if runs else (position, 1, 1)
        step = position - first if count == 1 else step
        if step and position == first + count * step and (position < 0) == (first < 0):
            runs[-1] = first, count + 1, step
        else:
            runs.append((position, 1, 1))
    if len(runs) > _MOST_RUNS:
        raise Unsupported(f"indices that make more than {_MOST_RUNS} slices")
    return runs
