"""Passes tensors to a program and back, without a copy where their strides allow it."""

import ctypes
from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from upfold.frontends.torch.traced import example, formula, is_tensor, sizes, traced_shape, traced_value
from upfold.integrations.torch.storages import StorageArray
from upfold.runtime.arrays import FLOAT32
from upfold.support.types import Array, Layout, Shape, from_channels_first

Order = tuple[int, ...]  # of axes in memory, outermost first

_MOST_SHAPES = 64  # as many as a program keeps plans for
_EMPTY = torch.empty(0, dtype=torch.float32, device="cpu")  # its `new` is the quickest way to a tensor
_LAYOUTS: tuple[Layout, ...] = ("channels_first", "channels_last")


def cheaper_layout(boundary: Sequence[Node]) -> Layout:
    """The layout in which PyTorch has to copy less of a program's inputs and outputs."""

    def copied(layout: Layout) -> int:
        shapes = {node: traced_shape(node) for node in boundary if is_tensor(node)}
        return sum(
            prod(shape)
            for node, shape in shapes.items()
            if not _same_memory(shape, _order_of(example(node)), _order(len(shape), layout))
        )

    return min(_LAYOUTS, key=copied)


class Input:
    """The array may refer to the tensor's memory without keeping it alive."""

    def __init__(self, node: Node, layout: Layout) -> None:
        self._order = _order(example(node).ndim, layout) if is_tensor(node) else ()
        self._geometry = lru_cache(_MOST_SHAPES)(self._work_out_geometry)

    def __call__(self, value: torch.Tensor | float) -> Array:
        if not isinstance(value, torch.Tensor):
            return np.array(value, np.float32)
        geometry, address = self._geometry(value.shape, value.stride()), value.data_ptr()
        if geometry and address and not address % FLOAT32.itemsize and not value.is_neg():
            shape, buffer_type = geometry  # DLPack would take a tenth of a tiny model's call
            return np.ndarray(shape, FLOAT32, buffer_type.from_address(address))
        return value.detach().permute(self._order).clone(memory_format=torch.contiguous_format).numpy()

    def _work_out_geometry(self, shape: Shape, strides: Shape) -> tuple[Shape, Any] | None:
        """The array's shape and the type of its buffer, if such a tensor can be read where it lies."""
        axes = zip(shape, strides, _strides(shape, self._order), strict=True)
        if any(size != 1 and stride != dense for size, stride, dense in axes):
            return None
        return tuple(shape[axis] for axis in self._order), ctypes.c_float * prod(shape)


class Output:
    """Gives a result the strides that it has in eager mode, on which a later `view` may rely."""

    def __init__(self, like: torch.Tensor, layout: Layout) -> None:
        self._wanted, self._stored = _order_of(like), _order(like.ndim, layout)
        self._like = tuple(map(traced_value, like.shape)), tuple(map(traced_value, like.stride()))
        self._geometry = lru_cache(_MOST_SHAPES)(self._work_out_geometry)

    def __call__(self, stored: Array) -> torch.Tensor:
        assert isinstance(stored, StorageArray)
        shape, strides, copy_strides = self._geometry(stored.shape)
        tensor = _EMPTY.new().set_(stored.storage, 0, shape, strides)
        return tensor.new_empty_strided(shape, copy_strides).copy_(tensor) if copy_strides else tensor

    def _work_out_geometry(self, stored_shape: Shape) -> tuple[Shape, Shape, Shape | None]:
        """The shape and strides with which PyTorch reads an array, and those of a copy if one is needed."""
        shape = tuple(stored_shape[place] for place in _inverse(self._stored))
        wanted = _strides(shape, self._wanted)
        like_shape, like_strides = self._like
        if shape == like_shape:  # an axis of size 1 may have any stride, such as one left by a slice
            axes = zip(shape, wanted, like_strides, strict=True)
            wanted = tuple(given if size == 1 else dense for size, dense, given in axes)
        if _same_memory(shape, self._stored, self._wanted):
            return shape, wanted, None
        return shape, _strides(shape, self._stored), wanted


def _strides(shape: Sequence[int], order: Order) -> Shape:
    return tuple(prod(shape[axis] for axis in order[place + 1 :]) for place in _inverse(order))


def has_default_strides(tensor: torch.Tensor) -> bool:
    """Unlike `is_contiguous`, this minds axes of size 1, by which PyTorch also picks a result's format."""
    return tensor.stride() == _strides(tensor.shape, tuple(range(tensor.ndim)))


def is_dense(node: Node) -> bool:
    """Whether, at every call, its elements fill a block of memory in one and the same order."""
    shape, strides, step = sizes(node), list(map(formula, example(node).stride())), 1
    for axis in reversed(_order_of(example(node))):
        if shape[axis] != 1 and strides[axis] != step:
            return False
        step *= shape[axis]
    return True


def _order(rank: int, layout: Layout) -> Order:
    return from_channels_first(tuple(range(rank)), layout)


def _inverse(order: Order) -> Order:
    return tuple(map(order.index, range(len(order))))


def _order_of(tensor: torch.Tensor) -> Order:
    """Of two axes with one stride, the inner has size 1."""
    shape = [traced_value(size) for size in tensor.shape]
    strides = [traced_value(stride) or 0 for stride in tensor.stride()]
    return tuple(sorted(range(len(shape)), key=lambda axis: (-strides[axis], shape[axis] == 1)))


def _same_memory(shape: Sequence[int], first: Order, second: Order) -> bool:
    return [axis for axis in first if shape[axis] > 1] == [axis for axis in second if shape[axis] > 1]
