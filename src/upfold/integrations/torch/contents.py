"""Tells what a region's weights hold now, as a hash, and reads as little of them as it can."""

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch.fx import Node

from upfold.backends.cpu.execution.fingerprint import Fingerprint
from upfold.backends.cpu.execution.threads import Pool
from upfold.frontends.torch.traced import example, is_given, traced_shape
from upfold.integrations.torch.tensors import is_dense
from upfold.integrations.torch.weights import is_module_state
from upfold.support import write_watch
from upfold.support.lazy import cached_property

# Asking the system takes over a microsecond, in which the hash reads about this much.
_LEAST_WATCHED_BYTES = 48 << 10
# Protecting a page slows its next write, so weights that were written must first rest for some calls.
_FIRST_WAIT, _WAIT_AFTER_WRITE = 1, 16
_WORD = 4  # the hash reads whole ones

_address_of = torch.Tensor.data_ptr


class Contents:
    """Of tensors with fixed shapes. A call gives the value of each of `self.nodes`."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        large = [node for node in nodes if _is_worth_watching(node)]
        self._small = small = [node for node in nodes if not _is_worth_watching(node)]
        self.nodes = [*small, *large]
        self._gathered = [index for index, node in enumerate(small) if not _lies_in_place(node)]
        self._large = _Watched(list(map(_bytes, large))) if large else None

    def __call__(self, tensors: Sequence[torch.Tensor], pool: Pool) -> Hashable:
        small = list(tensors[: len(self._small)])
        for index in self._gathered:
            small[index] = _gathered(small[index])
        digest = self._fingerprint(list(map(_address_of, small)), pool)
        return (digest, self._large(tensors[len(small) :], pool)) if self._large else digest

    @cached_property
    def _fingerprint(self) -> Fingerprint:
        return Fingerprint(list(map(_bytes, self._small)))


class _Seal:
    """Shows that tensors are as they were: the system watches their whole pages, and the rest is hashed."""

    def __init__(self, tensors: Sequence[torch.Tensor], pool: Pool) -> None:
        # A GPU writes to pinned memory without the page tables.
        suited = [t for t in tensors if not t.is_pinned() and not t.data_ptr() % _WORD]
        spans = [write_watch.whole_pages(t.data_ptr(), t.nbytes) for t in suited]
        watched = dict(zip(suited, write_watch.watch(spans), strict=True))
        rest = []
        for tensor in tensors:
            start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
            pages = watched.get(tensor)
            rest += [(start, pages.start), (pages.end, end)] if pages else [(start, end)]
        self._pages, self._starts = list(filter(None, watched.values())), [start for start, _ in rest]
        self._fingerprint = Fingerprint([end - start for start, end in rest])
        self._rest = self._fingerprint(self._starts, pool)

    def is_intact(self, pool: Pool) -> bool:
        return write_watch.are_unwritten(self._pages) and self._fingerprint(self._starts, pool) == self._rest


@dataclass
class _Place:
    """The memory of one set of weights."""

    watchers: list[Any]
    calls_to_wait: int = _FIRST_WAIT
    sealed: tuple[_Seal, bytes] | None = None


class _Watched:
    """Hashes blocks of `sizes` bytes, and once they rest, does so again only after a write."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._fingerprint = Fingerprint(sizes)
        self._places: dict[tuple[int, ...], _Place] = {}

    def __call__(self, tensors: Sequence[torch.Tensor], pool: Pool) -> bytes:
        addresses = tuple(map(_address_of, tensors))
        place = self._places.get(addresses) or self._add(addresses, tensors)
        if sealed := place.sealed:
            if sealed[0].is_intact(pool):
                return sealed[1]
            place.sealed, place.calls_to_wait = None, _WAIT_AFTER_WRITE
        place.calls_to_wait -= 1
        # The seal comes first, so that it notices whatever the hash misses.
        seal = _Seal(tensors, pool) if place.calls_to_wait < 0 else None
        digest = self._fingerprint(addresses, pool)
        place.sealed = (seal, digest) if seal else None
        return digest

    def _add(self, addresses: tuple[int, ...], tensors: Sequence[torch.Tensor]) -> _Place:
        places = self._places
        watchers = [weakref.ref(t.untyped_storage(), lambda _: places.pop(addresses, None)) for t in tensors]
        return places.setdefault(addresses, _Place(watchers))


def _is_worth_watching(node: Node) -> bool:
    is_large = is_module_state(node) and _bytes(node) >= _LEAST_WATCHED_BYTES
    return is_large and _lies_in_place(node) and write_watch.can_watch()


def _lies_in_place(node: Node) -> bool:
    """Only a tensor that is given has its strides guarded, and they may be free even if its sizes are not."""
    return is_given(node) and is_dense(node) and _fills_words(node)


def _fills_words(node: Node) -> bool:
    return not prod(traced_shape(node)) * example(node).itemsize % _WORD


def _gathered(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous() if tensor.nbytes % _WORD == 0 else tensor.contiguous().float()


def _bytes(node: Node) -> int:
    return prod(traced_shape(node)) * (example(node).itemsize if _fills_words(node) else _WORD)
