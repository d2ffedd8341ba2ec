"""Where one call runs, and how its arrays get there."""

from typing import Any

import pyopencl as cl
from pyopencl.array import Array as DeviceArray

from upfold.backends.gpu.drivers.opencl import arrays as device_arrays
from upfold.backends.gpu.drivers.opencl import buffers
from upfold.backends.gpu.drivers.opencl.allocation import Pool
from upfold.backends.gpu.drivers.opencl.devices import own_queue
from upfold.backends.gpu.drivers.opencl.queues import Queue, queue_for
from upfold.support.errors import Error


class Call:
    """It runs on the queue of its first device array, or else on upfold's own for `device`."""

    __slots__ = ("allocator", "host_memory", "other_queues", "queue", "resident")

    def __init__(self, device: cl.Device, inputs: tuple[Any, ...], out: Any) -> None:
        self.resident = resident = [array for array in (*inputs, out) if isinstance(array, DeviceArray)]
        self.queue: Queue = queue_for(_first_queue(resident) if resident else own_queue(device))
        # Those that may be using the arrays, or will reuse their memory as soon as they are dropped.
        self.other_queues: list[cl.CommandQueue] = []
        # Whether some device array wraps memory of the host's, which Python may free while kernels use it.
        self.host_memory = False
        raw = self.queue.raw
        for array in resident:
            if array.queue is not raw or (type(array.allocator) is Pool and array.allocator.queue is not raw):
                self._add_queues(array)
            self.host_memory |= buffers.check_memory(array, array is out)
        allocator = resident[0].allocator if resident else None
        self.allocator: Any = self.queue.pool if allocator is None or type(allocator) is Pool else allocator

    def on_device(self, array: Any) -> DeviceArray:
        """`array` as kernels can read it, copied only if it is not so already."""
        if self._is_plain(array):
            return array  # type: ignore[no-any-return]
        result = self.queue.empty(array.shape, array.dtype, self.queue.pool)
        device_arrays.copy(self.queue, array, result)
        return result

    def can_write(self, out: Any, source: DeviceArray) -> bool:
        """Whether kernels can write `out` where it lies, while they read `source`."""
        return (
            self._is_plain(out)
            and not buffers.share_a_buffer(out, source)
            and not (self.host_memory and buffers.share_addresses(out, source))
        )

    def _is_plain(self, array: Any) -> bool:
        return (
            isinstance(array, DeviceArray)
            and buffers.is_dense(array)
            and (not self.host_memory or buffers.is_aligned(array))
        )

    def _add_queues(self, array: DeviceArray) -> None:
        if array.context != self.queue.context:
            raise Error("all device arrays of one call, out included, must belong to the same OpenCL context")
        for queue in (array.queue, array.allocator.queue if type(array.allocator) is Pool else None):
            if queue is not None and queue != self.queue.raw and queue not in self.other_queues:
                self.other_queues.append(queue)


def _first_queue(arrays: list[DeviceArray]) -> cl.CommandQueue:
    for array in arrays:
        if array.queue is not None:
            return array.queue
    raise Error("a device array must have a queue to run on: pass array.with_queue(queue)")
