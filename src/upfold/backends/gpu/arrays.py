"""Makes arrays on a device, and copies to and from them."""

from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array as DeviceArray

from upfold.backends.gpu.allocation import check_size
from upfold.backends.gpu.building import build_kernels, most_threads
from upfold.backends.gpu.codegen.builder import Builder, Kernel
from upfold.backends.gpu.codegen.memory import Memory
from upfold.backends.gpu.codegen.values import Term
from upfold.backends.gpu.devices import target_of
from upfold.backends.gpu.queues import Queue
from upfold.backends.gpu.target import Target
from upfold.support.native_threads import gets_signals
from upfold.support.types import MAX_RANK, Shape


def empty(queue: Queue, shape: Shape, dtype: np.dtype[Any], allocator: Any) -> DeviceArray:
    """PyOpenCL's usual constructor takes longer than the rest of a call."""
    size, strides, flags = _dense_form(queue.device, shape, dtype)
    return DeviceArray(
        None,
        shape,
        dtype,
        allocator=allocator,
        strides=strides,
        _flags=flags,
        _fast=True,
        _size=size,
        _context=queue.context,
        _queue=queue.raw,
    )


@lru_cache(maxsize=256)
def _dense_form(device: cl.Device, shape: Shape, dtype: np.dtype[Any]) -> tuple[int, tuple[int, ...], Any]:
    check_size(device, prod(shape) * dtype.itemsize)
    outline = DeviceArray(None, shape, dtype, allocator=lambda size: None)  # type: ignore[arg-type, return-value]
    return outline.size, outline.strides, outline.flags


def copy(queue: Queue, source: Any, target: Any) -> None:
    """One of the two may be a NumPy array. Both are then dense, and the copy is over on return."""
    if not source.size:
        return
    if isinstance(source, np.ndarray):
        # The write would wait for earlier runs too, but deaf to Ctrl-C.
        if queue.ordered and queue.is_busy() and gets_signals():
            queue.wait(queue.last)
        written = cl.enqueue_copy(queue.raw, target.base_data, source)
        if not queue.ordered:
            written.wait()
    elif isinstance(target, np.ndarray):
        cl.enqueue_copy(queue.raw, target, source.base_data, wait_for=source.events)
    else:
        queue.last = event = _copy_strided(queue, source, target)
        # The copy waited for the events that it replaces.
        for array in (target,) if queue.ordered else (source, target):
            array.events[:] = [event]


def _copy_strided(queue: Queue, source: DeviceArray, target: DeviceArray) -> cl.Event:
    """Takes an element's bytes one by one, because a view need not be aligned."""
    missing = MAX_RANK - source.ndim
    numbers = {
        name: (array.offset, *[0] * missing, *array.strides, 1)
        for name, array in (("source", source), ("target", target))
    }
    kernel = _strided_kernel(target_of(queue.device))
    sized = kernel.at({**numbers, "extent": (*[1] * missing, *source.shape, source.dtype.itemsize)})
    built = build_kernels(queue.context, queue.device, [kernel])[kernel]
    threads = min(kernel.threads, most_threads(built, queue.device))
    work = -(-sized.work_items // threads) * threads
    arguments: tuple[Any, ...] = (source.base_data, target.base_data, *sized.numbers)
    return built(queue.raw, (work,), (threads,), *arguments, wait_for=[*source.events, *target.events])


@lru_cache(maxsize=8)
def _strided_kernel(target: Target) -> Kernel:
    k = Builder(target, wide=True)
    ends = [Memory.bound(k, name, "uint8", writes=name == "target") for name in ("source", "target")]
    place = k.work_items(k.sizes(MAX_RANK + 1, lambda numbers: numbers["extent"]))

    def offset(name: str) -> Term:
        start, *strides = k.sizes(MAX_RANK + 2, lambda numbers: numbers[name])
        return sum((index * stride for index, stride in zip(place, strides, strict=True)), start)

    ends[1].store(offset("target"), ends[0].load(offset("source")))
    return k.finish("strided copy")
