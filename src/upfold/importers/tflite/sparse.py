"""Constants that are stored without their zeros."""

from math import prod

import numpy as np

from upfold.errors import Error
from upfold.importers.tflite.flatbuffer import Table
from upfold.ops.base import Array, Shape

_INDEX_TYPES = {1: "<i4", 2: "<u2", 3: "u1"}
_MOST_ELEMENTS = 2**26  # a few bytes can claim any size


def densify(values: Array, shape: Shape, sparsity: Table) -> Array:
    """The values are the leaves of a tree. Each level is an axis, or an axis within a block."""
    if not 0 < prod(shape) <= _MOST_ELEMENTS:
        raise Error(f"a sparse constant must have 1 to {_MOST_ELEMENTS} elements, got shape {shape}")
    order, blocked, levels = sparsity.integers(0), sparsity.integers(1), sparsity.tables(2)
    rank = len(shape)
    _require(sorted(order) == list(range(rank + len(blocked))) and len(levels) == len(order))
    sizes, strides = list(shape), [prod(shape[axis + 1 :]) for axis in range(rank)]
    for number, axis in enumerate(blocked):
        block = levels[order.index(rank + number)].integer(1)
        _require(0 <= axis < rank and block > 0 and sizes[axis] % block == 0)
        sizes.append(block)
        strides.append(strides[axis])
        sizes[axis] //= block
        strides[axis] *= block

    positions = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        if level.integer(0, "b"):
            counts, indices = np.diff(_indices(level, 2)), _indices(level, 4)
            _require(counts.size == positions.size and counts.sum() == indices.size)
            _require(bool(((counts >= 0) & (counts <= sizes[axis])).all()))
            _require(bool(((indices >= 0) & (indices < sizes[axis])).all()))
            positions = np.repeat(positions, counts) + indices * strides[axis]
        else:
            positions = np.add.outer(positions, np.arange(sizes[axis]) * strides[axis]).ravel()
    _require(positions.size == values.size)
    dense = np.zeros(shape, values.dtype)
    dense.put(positions, values)
    return dense


def _indices(level: Table, field: int) -> Array:
    """A union takes two fields: its type, then its table."""
    kind = level.integer(field, "B")
    _require(kind in _INDEX_TYPES)
    return level.table(field + 1).array(0, _INDEX_TYPES[kind]).astype(np.int64)


def _require(condition: bool) -> None:
    if not condition:
        raise Error("the indices of a sparse constant do not fit its shape or its values")
