"""Memory for results. It is PyTorch's own, because a tensor around NumPy's could never be resized."""

import ctypes
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from upfold.backends.cpu.execution.buffers import MOST_KEPT_BYTES, Outputs
from upfold.support.types import Array, DType, Shape


class StorageArray(np.ndarray[Any, Any]):
    """An array over the whole of `storage`."""

    storage: torch.UntypedStorage


class StorageOutputs(Outputs):
    """A storage is used again once nothing else refers to it, which spares touching fresh pages."""

    def __init__(self, dtype: DType) -> None:
        super().__init__(dtype)
        self._storages: list[torch.UntypedStorage] = []

    def maker(self, shape: Shape) -> Callable[[], Array]:
        size = self.bytes_for(shape)
        return partial(self._array, shape, size, ctypes.c_char * size)

    def _array(self, shape: Shape, size: int, buffer_type: Any) -> Array:
        storage = self._storage(size)
        array = StorageArray(shape, self._dtype, buffer_type.from_address(storage.data_ptr()))
        array.storage = storage
        return array

    def _storage(self, size: int) -> torch.UntypedStorage:
        # The size is exact, because `torch.save` writes all of a storage.
        for storage, references in map(_with_references, self._storages):
            if references == _UNUSED and storage.nbytes() == size and _is_private(storage):
                return storage
        storage = torch.UntypedStorage(size, device="cpu")  # type: ignore[no-untyped-call]
        if size <= MOST_KEPT_BYTES:
            # Two, because in `y = model(x)` the last result lives until the call returns.
            self._storages = [storage, *self._storages[:1]]
        return storage


def _is_private(storage: torch.UntypedStorage) -> bool:
    """Another process may still read a shared one, and `Tensor.numpy` fixes a storage's size for good."""
    return storage.resizable() and not storage.is_shared()


def _with_references(storage: torch.UntypedStorage) -> tuple[torch.UntypedStorage, tuple[int, int]]:
    """Python's and those of tensors. Holding it while they are counted keeps other threads from taking it."""
    return storage, (sys.getrefcount(storage), torch._C._storage_Use_Count(storage._cdata))


_PROBE = [torch.UntypedStorage(0, device="cpu")]  # type: ignore[no-untyped-call]
_UNUSED = next(map(_with_references, _PROBE))[1]
