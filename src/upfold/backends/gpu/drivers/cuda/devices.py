"""Finds the CUDA devices, and says what goes wrong with them."""

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

from cuda.bindings import driver

from upfold.backends.gpu.drivers.cuda import nvrtc
from upfold.backends.gpu.drivers.process import DriverUse
from upfold.backends.gpu.drivers.program import LESS_MEMORY, MOST_IDLE_SHARE
from upfold.backends.gpu.target import cuda_target
from upfold.support.errors import Error, OutOfMemory
from upfold.support.lazy import cached_property

_OLDEST_DRIVER = 12030  # CUDA 12.3, whose graphs let a kernel start early
_RESULT, _ATTRIBUTE = driver.CUresult, driver.CUdevice_attribute
_RELAXED = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED

using_driver = DriverUse("CUDA")


def checked(answer: tuple[Any, ...]) -> Any:
    """The value that a function of the driver's returns after its status, if any."""
    if answer[0]:
        raise failure(answer[0])
    return answer[1] if len(answer) > 1 else None


def failure(status: Any) -> Error:
    if status == _RESULT.CUDA_ERROR_OUT_OF_MEMORY:
        return out_of_memory()
    return Error(f"CUDA failed with {status.name}: {driver.cuGetErrorString(status)[1].decode()}")


def out_of_memory() -> OutOfMemory:
    return OutOfMemory(f"the CUDA device is out of memory: {LESS_MEMORY}")


class Device:
    """It uses the primary context, as PyTorch, CuPy and JAX do."""

    def __init__(self, index: int) -> None:
        self.index, self._handle = index, checked(driver.cuDeviceGet(index))
        self.name: str = checked(driver.cuDeviceGetName(256, self._handle)).partition(b"\0")[0].decode()
        self.memory: int = checked(driver.cuDeviceTotalMem(self._handle))
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        limits = map(self._attribute, ("MULTIPROCESSOR_COUNT", "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"))
        self.target = cuda_target(f"{self.name} CUDA", 10 * major + minor, *limits)
        self.idle_releasers: list[Callable[[], None]] = []  # each empties the cache of a caller's allocator

    def describe(self) -> str:
        return (
            f"{self.name}, compute capability {self.target.capability / 10}, "
            f"{self.target.compute_units} multiprocessors, {self.memory / 2**30:.1f} GiB"
        )

    def check_abilities(self) -> None:
        if self.target.capability not in (known := nvrtc.capabilities()):
            raise Error(
                f"the CUDA device {self.name} has compute capability {self.target.capability / 10}, but "
                f"this NVRTC compiles for {min(known) / 10} to {max(known) / 10}: use device='opencl'"
            )

    @cached_property
    def context(self) -> int:
        return int(checked(driver.cuDevicePrimaryCtxRetain(self._handle)))

    @cached_property
    def stream(self) -> int:
        """For uploads, and for arrays whose library has no stream to offer."""
        with self.active():
            return new_stream()

    @cached_property
    def pool(self) -> Any:
        """For what a call needs, where its arrays' library has no allocator to offer."""
        properties = driver.CUmemPoolProps()
        properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.index
        threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        with self.active():
            pool = checked(driver.cuMemPoolCreate(properties))
            idle = driver.cuuint64_t(int(self.memory * MOST_IDLE_SHARE))
            checked(driver.cuMemPoolSetAttribute(pool, threshold, idle))
        return pool

    def active(self) -> "_Activation":
        """Makes it this thread's device for a block, and permits allocating while the caller captures."""
        return _Activation(self.context)

    def allocate(self, function: Callable[..., Any], *arguments: Any) -> int:
        """The address that the driver's `function` gives. Callers' allocators may hold all memory idle."""
        if (answer := function(*arguments))[0] == _RESULT.CUDA_ERROR_OUT_OF_MEMORY:
            for release in self.idle_releasers:
                release()
            answer = function(*arguments)
        return int(checked(answer))

    def free_with(self, owner: object, free: Callable[..., Any], *arguments: Any) -> None:
        """Calls the driver's `free` once `owner` is gone, but neither in a child nor at exit."""
        weakref.finalize(owner, self._free, free, arguments).atexit = False

    def _free(self, free: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        if not using_driver.inherited:
            with self.active():
                free(*arguments)

    def _attribute(self, name: str) -> int:
        attribute = getattr(_ATTRIBUTE, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(driver.cuDeviceGetAttribute(attribute, self._handle)))


class _Activation:
    def __init__(self, context: int) -> None:
        self._context = context

    def __enter__(self) -> None:
        checked(driver.cuCtxPushCurrent(self._context))
        self._mode = driver.cuThreadExchangeStreamCaptureMode(_RELAXED)[1]

    def __exit__(self, *exception: object) -> None:
        driver.cuThreadExchangeStreamCaptureMode(self._mode)
        driver.cuCtxPopCurrent()


def new_stream() -> int:
    """One that does not wait for the default stream."""
    return int(checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))


@cache
def all_devices() -> tuple[Device, ...]:
    """Raises `Error` if CUDA cannot start."""
    try:
        version = checked(driver.cuDriverGetVersion())
    except RuntimeError:  # the bindings look for the library at their first call
        raise Error("no CUDA driver was found: install NVIDIA's driver, or use device='cpu'") from None
    if version < (needed := max(_OLDEST_DRIVER, 1000 * nvrtc.version()[0])):
        raise Error(
            f"NVIDIA's driver is too old: it supports CUDA {_version_text(version)}, and upfold's kernels "
            f"need {_version_text(needed)}. Update the driver, or use device='opencl'"
        )
    (status,) = driver.cuInit(0)
    if status == _RESULT.CUDA_ERROR_NO_DEVICE:
        raise Error("CUDA's driver finds no device: check CUDA_VISIBLE_DEVICES, or use device='cpu'")
    # That is its answer where other code had started it before a fork.
    using_driver.inherited |= status == _RESULT.CUDA_ERROR_NOT_INITIALIZED
    using_driver.check()
    checked((status,))
    using_driver.started = True
    return tuple(map(Device, range(checked(driver.cuDeviceGetCount()))))


def descriptions() -> list[str]:
    """Of none, if CUDA cannot start. Asking for a device then says why."""
    try:
        return [device.describe() for device in all_devices()]
    except Error:
        return []


def find_device(index: int) -> Device:
    using_driver.check()
    devices = all_devices()
    if index >= len(devices):
        choices = ", ".join(f"'cuda:{device.index}' ({device.name})" for device in devices)
        raise Error(f"there is no device 'cuda:{index}': choose {choices} or 'cpu'")
    devices[index].check_abilities()
    return devices[index]


def _version_text(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"
