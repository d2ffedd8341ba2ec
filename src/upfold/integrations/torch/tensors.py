"""Passes tensors to a program and back, without a copy where their strides allow it."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod

import numpy as np
import torch
from torch.fx import Node

from upfold.arrays import tensor_to_numpy
from upfold.importers.fx.traced import example, formula, is_tensor, sizes, traced_shape, traced_value
from upfold.integrations.torch.storages import StorageArray
from upfold.ops.base import Array, Layout, Shape, from_channels_first

Order = tuple[int, ...]  # of axes in memory, outermost first

_CPU = torch.device("cpu")
_LAYOUTS: tuple[Layout, ...] = ("channels_first", "channels_last")


def cheaper_layout(boundary: Sequence[Node]) -> Layout:
    """The layout in which PyTorch has to copy less of a program's inputs and outputs."""

    def copied(layout: Layout) -> int:
        shapes = {node: traced_shape(node) for node in boundary if is_tensor(node)}
        return sum(
            prod(shape)
            for node, shape in shapes.items()
            if not _same_memory(shape, _traced_order(node), _order(len(shape), layout))
        )

    return min(_LAYOUTS, key=copied)


class Input:
    def __init__(self, node: Node, layout: Layout) -> None:
        self._order = _order(example(node).ndim, layout) if is_tensor(node) else ()

    def __call__(self, value: torch.Tensor | float) -> Array:
        if not isinstance(value, torch.Tensor):
            return np.array(value, np.float32)
        array = tensor_to_numpy(value).transpose(self._order)
        flags = array.flags
        if flags.c_contiguous and flags.aligned:
            return array
        return value.detach().permute(self._order).clone(memory_format=torch.contiguous_format).numpy()


class Output:
    """Gives a result the strides that it has in eager mode, on which a later `view` may rely."""

    def __init__(self, node: Node, layout: Layout) -> None:
        self._wanted, self._stored = _traced_order(node), _order(example(node).ndim, layout)

    def __call__(self, stored: Array) -> torch.Tensor:
        assert isinstance(stored, StorageArray)
        shape, strides, copies = _geometry(stored.shape, self._stored, self._wanted)
        tensor = torch.empty(0, dtype=torch.float32, device=_CPU).set_(stored.storage, 0, shape, strides)
        if copies:
            return torch.empty_permuted(shape, self._wanted, dtype=torch.float32, device=_CPU).copy_(tensor)
        return tensor


@lru_cache(1024)
def _geometry(stored_shape: Shape, stored: Order, wanted: Order) -> tuple[Shape, Shape, bool]:
    """The shape and strides with which PyTorch reads an array, and whether `wanted` takes a copy."""
    shape = tuple(stored_shape[place] for place in _inverse(stored))
    copies = not _same_memory(shape, stored, wanted)
    order = stored if copies else wanted
    strides = tuple(prod(shape[axis] for axis in order[place + 1 :]) for place in _inverse(order))
    return shape, strides, copies


def is_dense(node: Node) -> bool:
    """Whether, at every call, its elements fill a block of memory in one and the same order."""
    shape, strides, step = sizes(node), list(map(formula, example(node).stride())), 1
    for axis in reversed(_traced_order(node)):
        if shape[axis] != 1 and strides[axis] != step:
            return False
        step *= shape[axis]
    return True


def _order(rank: int, layout: Layout) -> Order:
    return from_channels_first(tuple(range(rank)), layout)


def _inverse(order: Order) -> Order:
    return tuple(map(order.index, range(len(order))))


def _traced_order(node: Node) -> Order:
    """Of two axes with one stride, the inner has size 1."""
    shape, strides = traced_shape(node), [traced_value(stride) or 0 for stride in example(node).stride()]
    return tuple(sorted(range(len(shape)), key=lambda axis: (-strides[axis], shape[axis] == 1)))


def _same_memory(shape: Sequence[int], first: Order, second: Order) -> bool:
    return [axis for axis in first if shape[axis] > 1] == [axis for axis in second if shape[axis] > 1]
