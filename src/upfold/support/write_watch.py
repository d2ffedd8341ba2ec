"""Asks the system whether pages of memory have been written, which is far cheaper than reading them.

Linux 6.7 can write-protect a process's own pages so that a write merely lifts the protection, with no signal
and no handler: that is userfaultfd's asynchronous mode. `PAGEMAP_SCAN` then tells which are still protected.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import platform
import struct
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from weakref import WeakValueDictionary

from upfold.support.native_threads import awaited_by_forks

if sys.platform == "linux":
    from fcntl import ioctl

# From linux/userfaultfd.h and linux/fs.h.
_USERFAULTFD = {"x86_64": 323, "aarch64": 282}
_USER_MODE_ONLY = 1  # which needs no privilege
_API, _REGISTER, _UNREGISTER, _WRITEPROTECT = 0xC018AA3F, 0xC020AA00, 0x8010AA01, 0xC018AA06
_API_VERSION, _FEATURE_WP_ASYNC, _REGISTER_MODE_WP, _WRITEPROTECT_MODE_WP = 0xAA, 1 << 15, 2, 1
_PAGEMAP_SCAN, _SCAN_CHECK_WPASYNC = 0xC0606610, 2
_WRITTEN, _FILE, _PRESENT = 2, 4, 8

_CLOSED = 2**31 - 1  # no descriptor; Python would refuse a negative one with a ValueError

_first_match = (ctypes.c_uint64 * 3)()  # a scan needs room for it, but only the count is read
_changing = awaited_by_forks()


class Pages:
    """Pages that were protected at some time."""

    def __init__(self, system: _System, start: int, end: int) -> None:
        self.system, self.start, self.end = system, start, end
        self.query = _query(start, end, _WRITTEN, _SCAN_CHECK_WPASYNC)
        self.is_current = True  # until any of them is protected anew, which erases the trace of a write

    def __del__(self) -> None:
        if self.is_current:
            with suppress(OSError):  # the memory may be gone
                self.system.control(_UNREGISTER, self.start, self.end - self.start)


def whole_pages(address: int, size: int) -> tuple[int, int]:
    """The start and the end of those inside a block."""
    return address + -address % mmap.PAGESIZE, address + size - (address + size) % mmap.PAGESIZE


def can_watch() -> bool:
    return _system() is not None


def watch(spans: Sequence[tuple[int, int]]) -> list[Pages | None]:
    """For the start and the end of some whole pages. None where a change could escape the system."""
    with _changing:
        system = _system()
        # Devices write to pinned pages without the page tables.
        if system is None or _status("VmPin"):
            return [None] * len(spans)
        return [system.watch(*span) for span in spans]


def are_unwritten(watched: Sequence[Pages]) -> bool:
    """Since before `watch` returned them. False may also mean that the system has lost track."""
    try:
        for pages in watched:
            if ioctl(pages.system.page_map, _PAGEMAP_SCAN, pages.query) or not pages.is_current:
                return False
    except OSError:  # other memory lies there now
        return False
    return True


class _System:
    def __init__(self) -> None:
        self.watched = WeakValueDictionary[tuple[int, int], Pages]()
        self.page_map = os.open("/proc/self/pagemap", os.O_RDONLY)
        call = (ctypes.c_long(n) for n in (_USERFAULTFD[platform.machine()], os.O_CLOEXEC | _USER_MODE_ONLY))
        descriptor = ctypes.CDLL(None).syscall(*call)
        self._faults = _CLOSED if descriptor < 0 else descriptor
        try:
            self.control(_API, _API_VERSION, _FEATURE_WP_ASYNC, 0)
        except OSError:
            self.close()
            raise

    def control(self, request: int, *words: int) -> None:
        ioctl(self._faults, request, _packed(*words))

    def watch(self, start: int, end: int) -> Pages | None:
        if (pages := self.watched.get((start, end))) and are_unwritten([pages]):
            return pages
        for other in list(self.watched.values()):
            if other.start < end and start < other.end:
                other.is_current = False
        try:
            # Another process can change a file's pages, and shared ones.
            if ioctl(self.page_map, _PAGEMAP_SCAN, _query(start, end, _FILE)):
                return None
            self.control(_REGISTER, start, end - start, _REGISTER_MODE_WP, 0)
            self.control(_WRITEPROTECT, start, end - start, _WRITEPROTECT_MODE_WP)
        except OSError:
            return None
        self.watched[start, end] = pages = Pages(self, start, end)
        return pages

    def close(self) -> None:
        for pages in self.watched.values():
            pages.is_current = False
        for descriptor in (self.page_map, self._faults):
            with suppress(OSError):
                os.close(descriptor)
        self.page_map = self._faults = _CLOSED


@cache
def _system() -> _System | None:
    if sys.platform != "linux" or platform.machine() not in _USERFAULTFD:
        return None
    try:
        if _status("Seccomp"):  # a filter may end the process for a call that it does not list
            return None
        system = _System()
    except OSError:
        return None
    # A child's descriptors would still speak of its parent's memory.
    os.register_at_fork(after_in_child=system.close)
    os.register_at_fork(after_in_child=_system.cache_clear)
    return system


def _status(name: str) -> int:
    fields = Path("/proc/self/status").read_bytes().split()
    key = f"{name}:".encode()
    return int(fields[fields.index(key) + 1]) if key in fields else 0


def _query(start: int, end: int, kind: int, flags: int = 0) -> bytearray:
    """For the first page that is of that `kind`, or not in memory."""
    found = (ctypes.addressof(_first_match), 1, 1)
    return _packed(96, flags, start, end, 0, *found, _PRESENT, 0, kind | _PRESENT, kind | _PRESENT)


def _packed(*words: int) -> bytearray:
    return bytearray(struct.pack(f"{len(words)}Q", *words))
