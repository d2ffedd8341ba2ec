"""Keeps threads out of the driver where that would hang or crash: after a fork, and while Python exits."""

import atexit
import ctypes
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol, TypeVar
from weakref import WeakSet

from upfold.support.errors import Error
from upfold.support.native_threads import Task, sleep, start_thread

# Work that waits for an event of the user's may never end.
_LONGEST_EXIT_SECONDS = 30
_EXIT_POLL_SECONDS = 0.005
_LONGEST_PROBE_SECONDS = 15  # a GPU's first context can take several
_FORKED_WITHOUT_EXEC = 0x40  # among Linux's flags of a process


class _Worker(Protocol):
    def is_busy(self) -> bool: ...


_Owner = TypeVar("_Owner")

_owners: WeakSet[object] = WeakSet()
_workers: WeakSet[_Worker] = WeakSet()
_threads_inside: set[int] = set()
_started = _inherited = _exiting = False


def note_driver_started() -> None:
    global _started
    _started = True


def probe_if_forked(probe: Callable[[], None]) -> None:
    """Other code may have started the driver before a fork. That shows only when it never answers."""
    global _inherited
    task = Task(probe)
    if not _inherited and _was_forked() and start_thread(task.run):
        try:
            task.result(_LONGEST_PROBE_SECONDS)
        except TimeoutError:
            _inherited = True
            check_process()


def _was_forked() -> bool:
    try:
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    except OSError:
        return False
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


def check_process() -> None:
    if _inherited:
        raise Error(
            "OpenCL cannot be used after a fork: start the process with multiprocessing's 'spawn' method"
        )
    if _exiting and threading.current_thread().daemon:
        raise SystemExit  # ends just the thread, without a word


class _DriverUse:
    def __enter__(self) -> None:
        # In this order, a thread is either waited for or turned away.
        _threads_inside.add(threading.get_ident())
        try:
            check_process()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        _threads_inside.discard(threading.get_ident())


# Encloses all that calls the driver. It is not to be nested.
using_driver = _DriverUse()


def keep_in_forks(owner: _Owner) -> _Owner:
    """A child never frees it, since releasing its OpenCL objects calls the driver too."""
    _owners.add(owner)
    return owner


def await_at_exit(worker: _Worker) -> None:
    _workers.add(worker)


def _after_fork() -> None:
    global _inherited
    _inherited = _started
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(_owners)))


@atexit.register
def _let_work_end() -> None:
    """Python aborts if it stops a thread inside PyOpenCL, and a driver crashes if it is unloaded at work."""
    global _exiting
    if _inherited:
        return
    _exiting, deadline = True, time.monotonic() + _LONGEST_EXIT_SECONDS
    _threads_inside.discard(threading.get_ident())
    while time.monotonic() < deadline and (_threads_inside or any(w.is_busy() for w in _workers)):
        sleep(_EXIT_POLL_SECONDS)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
