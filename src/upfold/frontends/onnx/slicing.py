"""Converters for Slice and Split."""

from upfold.frontends.axes import check_size, positive_axes, positive_axis
from upfold.frontends.onnx.call import Call
from upfold.frontends.onnx.table import Operator
from upfold.frontends.refusals import Malformed
from upfold.ir.builder import Builder
from upfold.ir.composites import shaping
from upfold.ir.dims import Size, is_natural, maximum, minimum
from upfold.ir.values import Value
from upfold.support.integers import ceil_div

# Exporters write "to the end" as the largest integer of either width.
ENDLESS = 2**31 - 1


def slice_(b: Builder, node: Call) -> Value:
    x = node.value()
    for axis, start, end, step in slice_bounds(node):
        if step < 0 and not is_natural(start):
            start = maximum(start, -x.shape[axis])  # unlike Python's, it stops at the first element
        if abs(step) > ENDLESS:  # it takes at most one element, and its stride would overflow
            b.require.limit(
                ENDLESS, x.shape[axis], "axis {} of shape {} is too long for its step", axis, x.shape
            )
            step = ENDLESS if step > 0 else -ENDLESS
        endless = isinstance(end, int) and (end if step > 0 else -end) >= ENDLESS
        x = shaping.index_range(b, x, axis, start, None if endless else end, step)
    return x


def slice_bounds(node: Call) -> list[tuple[int, Size, Size, int]]:
    """The axis, start, end and step of each range."""
    starts, ends, listed = node.sizes(1, "starts"), node.sizes(2, "ends"), node.indices(3, "axes")
    axes = positive_axes(list(range(len(starts))) if listed is None else listed, node.value().rank)
    steps = node.indices(4, "steps") or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise Malformed(f"starts, ends, axes and steps must be equally long, got {starts, ends, axes, steps}")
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
    return shaping.split(b, x, axis, lengths)


OPERATORS = {
    "Slice": Operator(slice_, ("starts", "ends", "axes"), 5),
    "Split": Operator(split, ("axis", "split", "num_outputs"), 2),
}
