"""Arrays on a device: their memory, and copies to and from them."""

from collections.abc import Callable
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array as DeviceArray
from pyopencl.tools import ImmediateAllocator, MemoryPool

from upfold.backends.opencl.building import build_kernels, most_threads
from upfold.backends.opencl.codegen.builder import Builder, Kernel
from upfold.backends.opencl.codegen.memory import ACCESS_BYTES, Memory
from upfold.backends.opencl.codegen.values import Term
from upfold.backends.opencl.devices import LESS_MEMORY, target_of
from upfold.backends.opencl.target import Target
from upfold.errors import Error
from upfold.ops.base import MAX_RANK, Array, Shape

# Of the device's memory, so much may wait in a pool for the next result.
_MOST_IDLE_SHARE = 1 / 16


def check_size(device: cl.Device, size: int) -> int:
    """The size to ask for."""
    if size > device.max_mem_alloc_size:
        raise Error(
            f"an array of {size / 2**20:.0f} MiB does not fit the memory of the OpenCL device "
            f"{device.name.strip()}, which takes {device.max_mem_alloc_size / 2**20:.0f} MiB in one piece: "
            f"{LESS_MEMORY}"
        )
    return max(size, ACCESS_BYTES)


def upload(queue: cl.CommandQueue, values: Array) -> cl.Buffer:
    """A constant, which any queue of the context may then read."""
    buffer = cl.Buffer(queue.context, cl.mem_flags.READ_ONLY, check_size(queue.device, values.nbytes))
    if values.size:
        cl.enqueue_copy(queue, buffer, np.ascontiguousarray(values))
    return buffer


def in_order(queue: cl.CommandQueue) -> bool:
    return not queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE


@lru_cache(maxsize=8)
def _allocator(queue: cl.CommandQueue) -> Callable[[int], Any] | None:
    """A driver takes longer to find memory than a kernel to fill it. A queue's order makes reuse safe."""
    if not in_order(queue):
        return None
    pool, most_idle = MemoryPool(ImmediateAllocator(queue)), queue.device.global_mem_size * _MOST_IDLE_SHARE

    def allocate(size: int) -> Any:
        buffer = pool.allocate(size)
        if pool.managed_bytes - pool.active_bytes > most_idle:
            pool.free_held()
        return buffer

    return allocate


def empty(queue: cl.CommandQueue, shape: Shape, dtype: np.dtype[Any], allocator: Any = None) -> DeviceArray:
    check_size(queue.device, prod(shape) * dtype.itemsize)
    return DeviceArray(queue, shape, dtype, allocator=allocator or _allocator(queue))


def is_plain(array: DeviceArray) -> bool:
    """Whether kernels can take it where it lies."""
    return not array.offset and array.flags.c_contiguous


def is_apart(out: DeviceArray, source: DeviceArray) -> bool:
    """Whether kernels can write `out` where it lies, while they read `source`."""
    return is_plain(out) and not (
        out.size and source.size and _whole(out.base_data) == _whole(source.base_data)
    )


def _whole(memory: Any) -> Any:
    """What tells a buffer, with all its sub-buffers, from the others."""
    if isinstance(memory, cl.MemoryObjectHolder):
        whole: Any = memory.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT) or memory
        return whole.int_ptr
    return memory.svm_ptr


def on_device(queue: cl.CommandQueue, array: Array | DeviceArray) -> DeviceArray:
    """`array` as kernels can read it, copied only if it is not so already."""
    if isinstance(array, DeviceArray) and is_plain(array):
        return array
    result = empty(queue, array.shape, array.dtype)
    copy(queue, array, result)
    return result


def copy(queue: cl.CommandQueue, source: Any, target: Any) -> None:
    """One of the two may be a NumPy array. Both are then plain, and the copy is over on return."""
    if not source.size:
        return
    if isinstance(source, np.ndarray):
        cl.enqueue_copy(queue, target.base_data, source)
    elif isinstance(target, np.ndarray):
        cl.enqueue_copy(queue, target, source.base_data, wait_for=source.events)
    else:
        target.add_event(_copy_strided(queue, source, target))


def _copy_strided(queue: cl.CommandQueue, source: DeviceArray, target: DeviceArray) -> cl.Event:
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
    return built(queue, (work,), (threads,), *arguments, wait_for=[*source.events, *target.events])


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
