"""Callers' arrays on a CUDA device, and what their libraries offer: a stream, memory, and copies."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from math import prod
from typing import Any

import numpy as np

from upfold.backends.gpu.codegen.memory import ACCESS_BYTES
from upfold.backends.gpu.drivers.cuda import dlpack
from upfold.backends.gpu.drivers.cuda.devices import Device, find_device, using_driver
from upfold.backends.gpu.drivers.cuda.launches import Launch, as_pointers, load_functions
from upfold.backends.gpu.drivers.cuda.memory import Allocation, Pooled, download, is_capturing
from upfold.backends.gpu.drivers.strided import copy_sizes, dense_strides, in_c_order
from upfold.backends.gpu.kernels.movement import byte_copy
from upfold.support.errors import Error, OutOfMemory
from upfold.support.types import MAX_RANK, Array, Shape


@dataclass(slots=True)
class CudaArray:
    owner: Any  # keeps the memory alive
    library: "Library"
    address: int
    shape: Shape
    strides: Shape | None  # in bytes; None for C's order
    type_name: str
    namespace: Any = None  # the module with the `from_dlpack` that makes arrays of its kind

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.type_name)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def is_plain(self) -> bool:
        """Whether kernels can use it where it lies."""
        dense = self.strides is None or in_c_order(self.shape, self.strides, self.dtype.itemsize)
        return dense and not self.address % ACCESS_BYTES

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self.library.device.index

    def plain(self) -> "CudaArray":
        """Itself if it is so, and otherwise a copy. The device must be active."""
        if self.is_plain:
            return self
        self.library.copy(self, result := self.library.empty(self.shape, self.type_name))
        return result

    def get(self) -> Array:
        with using_driver, self.library.device.active():
            if is_capturing(self.library.stream()):
                raise Error(
                    "a call that reads weights or sizes from the GPU cannot be captured in a CUDA graph"
                )
            source = self.plain()
            return download(source.address, np.empty(self.shape, self.dtype), self.library.stream())


class Library:
    """For NumPy, and all that only DLPack reaches, such as JAX. Work goes to the device's own stream."""

    # Whether its arrays are reused in the order of its stream. If not, a call must wait for its work.
    is_ordered = False
    has_graph_pools = False  # whether it keeps what is freed during a capture for that graph alone
    out_of_memory: type[Exception] = OutOfMemory  # what its allocator raises

    def __init__(self, device: Device) -> None:
        self.device = device

    def stream(self) -> int:
        return self.device.stream

    def view(self, value: Any) -> CudaArray:
        try:
            capsule = dlpack.capsule_of(value, self.stream())
        except (BufferError, RuntimeError) as error:
            raise Error(f"a {type(value).__name__} could not be passed by DLPack: {error}") from None
        tensor = dlpack.Tensor.inside(capsule)
        axes = range(tensor.ndim)
        strides = (
            tuple([tensor.strides[axis] * tensor.bits // 8 for axis in axes]) if tensor.strides else None
        )
        shape, address = tuple([tensor.shape[axis] for axis in axes]), tensor.data + tensor.byte_offset
        namespace = value.__array_namespace__() if hasattr(value, "__array_namespace__") else None
        return CudaArray(capsule, self, address, shape, strides, tensor.type_name, namespace)

    def empty(self, shape: Shape, type_name: str) -> CudaArray:
        return self._array_in(Pooled, shape, type_name)

    def empty_result(self, shape: Shape, type_name: str) -> CudaArray:
        """DLPack's consumers let go of an array while streams that upfold does not know still read it."""
        return self._array_in(Allocation, shape, type_name)

    def allocate(self, size: int) -> tuple[Any, int]:
        """Returns the owner of so many bytes, and their address."""
        if not size:
            return None, 0
        array = self.empty((size,), "uint8")
        return array.owner, array.address

    def copy(self, source: CudaArray, target: CudaArray) -> None:
        """Both are its own."""
        if len(source.shape) > MAX_RANK:
            raise Error(f"an array of more than {MAX_RANK} axes must be contiguous, got shape {source.shape}")
        if 0 not in source.shape:
            ends = ((0, array.strides) for array in (source, target))
            sizes, kernel = (
                copy_sizes(source.shape, source.dtype.itemsize, *ends),
                byte_copy(self.device.target),
            )
            pointers = as_pointers([source.address, target.address])
            (function,) = load_functions(self.device, [kernel])
            Launch(self.device, kernel, function, sizes, pointers).enqueue(self.stream())

    def result(self, array: CudaArray, like: CudaArray) -> Any:
        """One that `empty_result` made, for a caller who passed `like`."""
        exported = dlpack.Exported(array.owner, self.device.index, array.address, array.shape, array.dtype)
        return exported if like.namespace is None else like.namespace.from_dlpack(exported)

    def _array_in(self, kind: type[Allocation | Pooled], shape: Shape, type_name: str) -> CudaArray:
        memory = kind(self.device, prod(shape) * np.dtype(type_name).itemsize)
        return CudaArray(memory, self, memory.address, shape, None, type_name)


class _OrderedLibrary(Library, ABC):
    is_ordered = True

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        device.idle_releasers.append(lambda: None if is_capturing(self.stream()) else self._release_idle())

    @abstractmethod
    def _release_idle(self) -> None: ...

    def empty_result(self, shape: Shape, type_name: str) -> CudaArray:
        return self.empty(shape, type_name)

    def result(self, array: CudaArray, like: CudaArray) -> Any:
        return array.owner


class PyTorch(_OrderedLibrary):
    """Its tensors say what DLPack would, in a tenth of the time.

    The stream and new tensors come from the functions that Inductor's code calls. Each of the public ones
    would add a quarter to a tiny layer's call.
    """

    has_graph_pools = True

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.torch = torch = sys.modules["torch"]
        self.out_of_memory, self._index = torch.OutOfMemoryError, device.index
        self.current_stream: Callable[[], int] = partial(torch._C._cuda_getCurrentRawStream, device.index)
        self._current_device, self._new = (
            torch._C._cuda_getDevice,
            torch._C._dynamo.guards._empty_strided_cuda,
        )

    def stream(self) -> int:
        return self.current_stream()

    def view(self, value: Any) -> CudaArray:
        if (
            value.layout is not self.torch.strided
            or value.is_nested
            or (value.numel() and not value.data_ptr())
        ):
            raise Error(f"a CUDA tensor must be dense and have memory, got a {value.type()}")
        tensor = value.resolve_neg()
        strides = None if tensor.is_contiguous() else tuple([n * tensor.itemsize for n in tensor.stride()])
        name = str(tensor.dtype).removeprefix("torch.")
        return CudaArray(tensor, self, tensor.data_ptr(), tuple(tensor.shape), strides, name)

    def new_tensor(self, shape: Shape, strides: Shape, dtype: Any) -> Any:
        if self._current_device() == self._index:
            return self._new(shape, strides, dtype)
        return self.torch.empty_strided(shape, strides, dtype=dtype, device=self._index)

    def empty(self, shape: Shape, type_name: str) -> CudaArray:
        if (dtype := getattr(self.torch, type_name, None)) is None:
            raise Error(f"PyTorch has no type for a result of {type_name}: use NumPy arrays")
        tensor = self.new_tensor(shape, dense_strides(shape, 1), dtype)
        return CudaArray(tensor, self, tensor.data_ptr(), shape, None, type_name)

    def copy(self, source: CudaArray, target: CudaArray) -> None:
        target.owner.detach().copy_(source.owner.detach())

    def _release_idle(self) -> None:
        self.torch.cuda.empty_cache()


class _CuPy(_OrderedLibrary):
    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._cupy = sys.modules["cupy"]
        self.out_of_memory = self._cupy.cuda.memory.OutOfMemoryError

    def stream(self) -> int:
        return int(self._cupy.cuda.get_current_stream(self.device.index).ptr)

    def view(self, value: Any) -> CudaArray:
        return CudaArray(value, self, value.data.ptr, value.shape, value.strides, value.dtype.name)

    def empty(self, shape: Shape, type_name: str) -> CudaArray:
        with self._cupy.cuda.Device(self.device.index):
            return self.view(self._cupy.empty(shape, type_name))

    def copy(self, source: CudaArray, target: CudaArray) -> None:
        with self._cupy.cuda.Device(self.device.index):
            target.owner[...] = source.owner

    def _release_idle(self) -> None:
        with self._cupy.cuda.Device(self.device.index):
            self._cupy.get_default_memory_pool().free_all_blocks()


@cache
def library_on(kind: type[Library], index: int) -> Any:
    return kind(find_device(index))


def cuda_array(value: Any) -> CudaArray:
    """For one that is on a CUDA device."""
    if isinstance(value, CudaArray):
        return value
    if _is_a(value, "torch", "Tensor"):
        library: Library = library_on(PyTorch, value.get_device())
    else:
        library = library_on(
            _CuPy if _is_a(value, "cupy", "ndarray") else Library, value.__dlpack_device__()[1]
        )
    return library.view(value)


def _is_a(value: object, module: str, name: str) -> bool:
    """If it is, the caller has imported the module already."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
