"""Tells whether blocks of memory have changed, in one pass over them at the speed of the caches.

Comparing with a copy would read twice as much. The hash is NH, as in UMAC, taken twice with shifted keys.
The key is random, so any given change goes unnoticed with a probability of at most 2 ** -64.
"""

import ctypes
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import ClassVar

import numpy as np

from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.codegen.jit import load_functions, native_function
from upfold.backends.cpu.codegen.records import (
    Address,
    Number,
    Packed,
    Record,
    Shared,
    address_of,
    aligned_copy,
)
from upfold.backends.cpu.execution.openmp import OpenMpPool
from upfold.backends.cpu.execution.threads import Pool
from upfold.backends.cpu.isa import select_isa
from upfold.backends.cpu.llvm.emitter import CACHE_LINE, FLOAT, WORD
from upfold.backends.cpu.llvm.values import Int, Pointer
from upfold.support.types import Array

# The key is as long as a piece, and must stay in the first cache.
_PIECE_BYTES = 16 << 10
_PIECES_IN_TASK = 16  # so that dealing out a task costs little beside reading it
_PREFETCHED_BYTES = 4096  # a page, at whose end the processor's own prefetching stops
_HASHES = 2  # with different keys, so that chance must fool both
_LOW_HALF = (1 << 32) - 1


class _Piece(Record):
    block = Number()
    offset = Number()
    length = Number()


class _Job(Record):
    """In memory, the address of each block follows it, and then the hashes of each piece."""

    pieces = Address()
    piece_count = Number()
    block_count = Number()
    key = Address()
    next_piece = Shared()


@dataclass(frozen=True)
class Hasher:
    """Takes a `_Job`, which any number of threads can share."""

    argument_count: ClassVar[int] = 1

    def generate(self, k: Builder) -> None:
        job = _Job(k, k.arguments[0])
        blocks, count, key = job.address + _Job.size, job.piece_count, job.key
        hashes = blocks + job.block_count * WORD
        with k.until_done() as again:
            first = k.atomic_update("add", job.next_piece, _PIECES_IN_TASK)
            again.append(first + _PIECES_IN_TASK < count)
            with k.loop(first, count.at_most(first + _PIECES_IN_TASK)) as index:
                piece = _Piece.at(k, job.pieces, index)
                start = k.load_pointer(blocks + piece.block * WORD) + piece.offset
                for which, value in enumerate(_hash(k, start, piece.length, key)):
                    k.write(hashes + (index * _HASHES + which) * WORD, value)


def _hash(k: Builder, start: Pointer, size: Int, key: Pointer) -> list[Int]:
    step = k.lanes * FLOAT
    sums = [k.integers([0] * (k.lanes // 2))] * _HASHES

    def add(offset: Int, count: Int | None) -> None:
        words = k.load_as(Int, "i32", start + offset, count)
        for which in range(_HASHES):
            pairs = (words + k.load_as(Int, "i32", key + offset + which * CACHE_LINE)).split("i64")
            sums[which] += (pairs & _LOW_HALF) * (pairs >> 32 & _LOW_HALF)

    whole = size & -step
    with k.loop(0, whole, step, sums) as offset:
        k.prefetch(start + offset + _PREFETCHED_BYTES, 1)
        add(offset, None)
    with k.when(whole < size, sums):
        add(whole, (size - whole) // FLOAT)
    return [reduce(Int.__add__, map(total.lane, range(total.lanes))) for total in sums]


@cache
def _key() -> Array:
    return aligned_copy(np.frombuffer(os.urandom(_PIECE_BYTES + _HASHES * CACHE_LINE), np.uint8), np.uint8)


class Fingerprint:
    """For blocks of `sizes` bytes, each a multiple of 4. Results hold within one process."""

    def __init__(self, sizes: Sequence[int]) -> None:
        pieces = [
            _Piece.words(block=block, offset=offset, length=min(size - offset, _PIECE_BYTES))
            for block, size in enumerate(sizes)
            for offset in range(0, size, _PIECE_BYTES)
        ]
        self._pieces = Packed([word for piece in pieces for word in piece])
        self._header = _Job.words(
            pieces=self._pieces.address,
            piece_count=len(pieces),
            block_count=len(sizes),
            key=address_of(_key()),
            next_piece=0,
        )
        self._filled = struct.Struct(f"{len(self._header) + len(sizes)}Q")
        self._job_type = ctypes.c_uint64 * (len(self._header) + len(sizes) + len(pieces) * _HASHES)
        self._worth_sharing = sum(sizes) > _PIECE_BYTES * _PIECES_IN_TASK
        isa = select_isa()
        self._address = load_functions(isa, [Hasher()])[Hasher()]
        self._hash_alone = native_function(isa, Hasher(), ctypes.c_void_p)

    def __call__(self, addresses: Sequence[int], pool: Pool) -> bytes:
        job = self._job_type()
        self._filled.pack_into(job, 0, *self._header, *addresses)
        if self._worth_sharing and isinstance(pool, OpenMpPool):
            pool.on_each_thread(self._address, ctypes.addressof(job))
        else:
            self._hash_alone(job)
        return bytes(job)[self._filled.size :]
