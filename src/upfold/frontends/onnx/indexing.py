"""Converters for the operators that make or follow positions."""

from math import ceil

import numpy as np

from upfold.frontends.axes import positive_axis
from upfold.frontends.onnx.call import Call
from upfold.frontends.onnx.table import Operator
from upfold.frontends.refusals import Malformed
from upfold.ir.builder import Builder
from upfold.ir.values import Value, constant
from upfold.support.errors import Error, Unsupported

_MOST_RUNS = 64  # each is a step of its own; beyond a few dozen, another runtime's one kernel is faster


def range_(b: Builder, node: Call) -> Value:
    dtype = node.alike(3)[0].dtype
    start, limit, delta = (node.constant(index, "bounds").item() for index in range(3))
    if not delta:
        raise Malformed("its delta cannot be 0")
    count = max(-((start - limit) // delta) if "int" in dtype else ceil((limit - start) / delta), 0)
    b.budget.compute(8 * count)
    return constant(start + np.arange(count) * delta, dtype)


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


OPERATORS = {
    "Gather": Operator(gather, ("axis",), 2),
    "Range": Operator(None, ("stash_type",), 3, range_),
}
