"""Keeps LLVM's work whole, whatever signals, threads and forks come."""

from collections.abc import Callable
from typing import TypeVar

from upfold.support.native_threads import Task, awaited_by_forks, gets_signals, start_thread

T = TypeVar("T")

_lock = awaited_by_forks()


def undisturbed(work: Callable[[], T]) -> T:
    """Does `work` while no other is done, and where no signal's handler can raise an exception into it.

    llvmlite frees memory twice, or in the wrong order, if Ctrl-C comes between two of its lines.
    """

    def alone() -> T:
        with _lock:
            return work()

    task = Task(alone)
    if not (gets_signals() and start_thread(task.run)):
        task.run()
    try:
        return task.result()
    finally:
        # After Ctrl-C, the process must not end under LLVM.
        with _lock:
            pass
