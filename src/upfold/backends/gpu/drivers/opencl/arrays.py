"""Makes arrays on a device, and copies to and from them."""

from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array as DeviceArray

from upfold.backends.gpu.drivers.opencl.allocation import check_size
from upfold.backends.gpu.drivers.opencl.building import build_kernels, most_threads
from upfold.backends.gpu.drivers.opencl.devices import target_of
from upfold.backends.gpu.drivers.opencl.queues import Queue
from upfold.backends.gpu.kernels.movement import BYTE_COPY_SIZES, byte_copy
from upfold.ir.dims import Sizes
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
    ones, zeros = ([fill] * (MAX_RANK - source.ndim) for fill in (1, 0))
    numbers = [*ones, *source.shape, source.dtype.itemsize]
    numbers += [n for array in (source, target) for n in (array.offset, *zeros, *array.strides, 1)]
    kernel, sizes = (
        byte_copy(target_of(queue.device)),
        Sizes(dict(zip(BYTE_COPY_SIZES, numbers, strict=True))),
    )
    built = build_kernels(queue.context, queue.device, [kernel])[kernel]
    threads = min(kernel.threads, most_threads(built, queue.device))
    work = -(-sizes[kernel.work_items] // threads) * threads
    arguments: tuple[Any, ...] = (source.base_data, target.base_data, *kernel.packed_numbers(sizes))
    return built(queue.raw, (work,), (threads,), *arguments, wait_for=[*source.events, *target.events])
