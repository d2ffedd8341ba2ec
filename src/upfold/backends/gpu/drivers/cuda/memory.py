"""Memory on a device, copies to and from it, and the order between streams. The device must be active."""

from typing import Any

import numpy as np
from cuda.bindings import driver

from upfold.backends.gpu.drivers.cuda.devices import Device, checked
from upfold.backends.gpu.drivers.waiting import wait_until
from upfold.support.types import Array

_NOT_READY = driver.CUresult.CUDA_ERROR_NOT_READY


class Allocation:
    """Any stream may use it. Freeing it waits for all of the device's work."""

    def __init__(self, device: Device, size: int) -> None:
        self.size, self.address = size, device.allocate(driver.cuMemAlloc, max(size, 1))
        device.free_with(self, driver.cuMemFree, self.address)


class Constant(Allocation):
    def __init__(self, device: Device, values: Array) -> None:
        super().__init__(device, values.nbytes)
        upload(values := np.ascontiguousarray(values), self.address, device.stream)
        checked(driver.cuStreamSynchronize(device.stream))


class Pooled:
    """It comes and goes in the order of the device's own stream."""

    def __init__(self, device: Device, size: int) -> None:
        self.address = device.allocate(
            driver.cuMemAllocFromPoolAsync, max(size, 1), device.pool, device.stream
        )
        device.free_with(self, driver.cuMemFreeAsync, self.address, device.stream)


def upload(values: Array, address: int, stream: int) -> None:
    if values.size:
        checked(driver.cuMemcpyHtoDAsync(address, values.ctypes.data, values.nbytes, stream))


def download(address: int, values: Array, stream: int) -> Array:
    """It is over on return."""
    if values.size:
        finish(stream)  # the copy would wait too, but deaf to Ctrl-C
        checked(driver.cuMemcpyDtoHAsync(values.ctypes.data, address, values.nbytes, stream))
        checked(driver.cuStreamSynchronize(stream))
    return values


def new_event() -> Any:
    return checked(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))


def await_event(event: Any) -> None:
    def is_over() -> bool:
        (status,) = driver.cuEventQuery(event)
        return status != _NOT_READY and checked((status,)) is None

    wait_until(is_over)


def hold_back(later: int, earlier: int) -> None:
    """What goes into one stream from now on waits for all that the other holds."""
    event = new_event()
    try:
        checked(driver.cuEventRecord(event, earlier))
        checked(driver.cuStreamWaitEvent(later, event, 0))
    finally:
        driver.cuEventDestroy(event)


def finish(stream: int) -> None:
    """Waits for what it holds now. Other threads may go on adding to it."""
    event = new_event()
    try:
        checked(driver.cuEventRecord(event, stream))
        await_event(event)
    finally:
        driver.cuEventDestroy(event)


def is_capturing(stream: int) -> bool:
    """The default stream never is."""
    return bool(stream and checked(driver.cuStreamIsCapturing(stream)))
