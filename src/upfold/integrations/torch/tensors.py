"""Passes tensors to a program and back, without a copy where their strides allow it."""

from collections.abc import Sequence
from math import prod

import numpy as np
import torch
from torch.fx import Node

from upfold.arrays import tensor_to_numpy
from upfold.importers.fx.traced import example, is_tensor, traced_shape, traced_value
from upfold.ops.base import Array, Layout, from_channels_first

Order = tuple[int, ...]  # of axes in memory, outermost first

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
        self._wanted, stored = _traced_order(node), _order(example(node).ndim, layout)
        self._copies = not _same_memory(traced_shape(node), self._wanted, stored)
        self._renamed = self._wanted != stored
        self._from_stored, self._from_wanted = _inverse(stored), _inverse(self._wanted)

    def __call__(self, stored: Array) -> torch.Tensor:
        array = stored.transpose(self._from_stored)
        if self._copies:
            result = torch.empty_permuted(array.shape, self._wanted, dtype=torch.float32, device="cpu")
            return result.copy_(torch.from_numpy(array))
        if self._renamed:  # only the strides of axes of size 1 differ
            shape = [array.shape[axis] for axis in self._wanted]
            array = stored.reshape(-1).reshape(shape).transpose(self._from_wanted)
        return torch.from_numpy(array)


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
