"""Memory for runs. It is reused, because touching fresh pages costs more than many layers do."""

import sys
from collections.abc import Callable
from functools import partial
from math import prod

import numpy as np

from upfold.backends.cpu.codegen.records import address_of, aligned_empty
from upfold.backends.cpu.llvm.emitter import CACHE_LINE
from upfold.support.native_threads import Local, Lock
from upfold.support.types import Array, DType, Shape

# Smaller outputs come straight from NumPy.
_LEAST_KEPT_BYTES = 1 << 15
# Larger ones are given back to the system as soon as the caller drops them.
MOST_KEPT_BYTES = 1 << 28


def check_room(size: int) -> None:
    """Raises MemoryError unless the system would grant so many bytes in one piece.

    Linux grants each of several pieces that it cannot back together, and then ends the process.
    """
    if size > MOST_KEPT_BYTES:
        np.empty(size, np.uint8)


class Scratch(Local):
    """The tasks' memory. Each calling thread has one, for all its runs, so it stays warm in the caches."""

    memory = aligned_empty(0, np.uint8)

    def grow(self, size: int) -> Array:
        self.memory = aligned_empty(size, np.uint8)
        return self.memory


class Arenas:
    """Memory for a program's intermediate tensors: one block for each run under way."""

    def __init__(self) -> None:
        self._idle: list[Array] = []

    def take(self, size: int) -> Array:
        try:
            arena = self._idle.pop()
        except IndexError:
            pass
        else:
            if arena.size >= size:
                return arena
            del arena
        # Pages that are never touched cost nothing, and the room spares a larger input from starting afresh.
        return aligned_empty(size + min(size, MOST_KEPT_BYTES), np.uint8)

    def give_back(self, arena: Array) -> None:
        self._idle.append(arena)


class Outputs:
    """Aligned arrays for one output. A block is used again once nothing else refers to it."""

    def __init__(self, dtype: DType) -> None:
        self._dtype = np.dtype(dtype)
        self._blocks: list[tuple[Array, int]] = []
        self._lock = Lock()

    def bytes_for(self, shape: Shape) -> int:
        return prod(shape) * self._dtype.itemsize

    def release(self) -> None:
        self._blocks = []

    def maker(self, shape: Shape) -> Callable[[], Array]:
        if self.bytes_for(shape) < _LEAST_KEPT_BYTES:
            return partial(np.empty, shape, self._dtype)
        return partial(self._new, shape)

    def _new(self, shape: Shape) -> Array:
        size = self.bytes_for(shape) + CACHE_LINE
        if size > MOST_KEPT_BYTES or not self._lock.acquire(blocking=False):
            return aligned_empty(prod(shape), self._dtype).reshape(shape)
        try:
            for entry in self._blocks:
                # Every view of a block refers to it.
                if size <= entry[0].size <= 4 * size and sys.getrefcount(entry[0]) <= _UNUSED:
                    break
            else:
                # Once sizes vary, room to grow saves the next larger output from touching all its pages anew.
                varies = any(other.size != size for other, _ in self._blocks)
                block = np.empty(size * 2 if varies else size, np.uint8)
                entry = (block, -address_of(block) % CACHE_LINE)
                # Two, because in `y = layer(x)` the last result lives until the call returns.
                self._blocks = [entry, *self._blocks[:1]]
            return np.ndarray(shape, self._dtype, *entry)
        finally:
            self._lock.release()


_PROBE = (np.empty(0), 0)
_UNUSED = sys.getrefcount(_PROBE[0])
