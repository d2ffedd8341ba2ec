"""Progress while kernels are compiled."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress

from upfold.backends.progress import compile_progress

# A shorter compilation is over before anyone wonders what is going on.
QUIET_SECONDS = 0.3


@contextmanager
def show_compile_progress() -> Iterator[None]:
    """Reports long compilations on standard error: a bar on a terminal, otherwise one line."""
    console = Console(stderr=True)
    bar = Progress("Compiling kernels", BarColumn(), MofNCompleteColumn(), console=console, transient=True)
    task = bar.add_task("")
    started: float | None = None
    announced = False

    def report(done: int, total: int) -> None:
        nonlocal started, announced
        started = started or time.monotonic()
        bar.update(task, completed=done, total=total)
        if done == total:
            started = None
            bar.live.stop()
        elif time.monotonic() - started > QUIET_SECONDS:
            if console.is_terminal:
                bar.live.start()
            elif not announced:
                announced = True
                console.print(f"Compiling {total} kernels.", highlight=False)

    try:
        with compile_progress(report):
            yield
    finally:
        bar.live.stop()
