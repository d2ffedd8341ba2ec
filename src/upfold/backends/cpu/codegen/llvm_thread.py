"""Keeps LLVM's work whole, whatever signals, threads and forks come."""

import _thread
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")

_lock = threading.Lock()

if os.name == "posix":
    # A child must not inherit LLVM halfway through a compilation.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def undisturbed(work: Callable[[], T]) -> T:
    """Does `work` while no other is done, and where no signal's handler can raise an exception into it.

    llvmlite frees memory twice, or in the wrong order, if Ctrl-C comes between two of its lines. The
    standard library's futures and `Thread` can hang then, so this uses bare threads and locks.
    """
    results: list[T] = []
    errors: list[BaseException] = []
    working = _thread.allocate_lock()

    def attempt() -> None:
        try:
            with _lock:
                results.append(work())
        except BaseException as error:
            errors.append(error)
        working.release()

    working.acquire()
    if not _started_apart(attempt):
        attempt()
    try:
        working.acquire()
    finally:
        # After Ctrl-C, the process must not end under LLVM.
        with _lock:
            pass
    if errors:
        raise errors.pop()
    return results[0]


@contextmanager
def usual_stack_size() -> Iterator[None]:
    """For threads that start meanwhile. The program may have chosen a size that suits only its own."""
    chosen = threading.stack_size(0)
    try:
        yield
    finally:
        threading.stack_size(chosen)


def _started_apart(function: Callable[[], None]) -> bool:
    # Only the main thread handles signals.
    if threading.current_thread() is not threading.main_thread() or sys.is_finalizing():
        return False
    try:
        with usual_stack_size():
            _thread.start_new_thread(function, ())
    except RuntimeError:  # the system refuses a thread
        return False
    return True
