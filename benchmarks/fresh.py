"""Fresh processes with the default allocator, and their resident memory (which only Linux reports)."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


def in_fresh_process(function: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def peak_resident_bytes() -> int | None:
    # `getrusage` would count the parent's peak too: it survives exec.
    status = Path("/proc/self/status")
    lines = status.read_text().splitlines() if status.exists() else []
    return next((int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM")), None)


def peak_growth_bytes(work: Callable[[], object]) -> int | None:
    """How far resident memory rises, at most, during `work`."""
    try:
        Path("/proc/self/clear_refs").write_text("5")  # Lowers the recorded peak to the present size.
        before = peak_resident_bytes()
    except OSError:
        before = None
    work()
    after = peak_resident_bytes()
    return after - before if before and after else None
