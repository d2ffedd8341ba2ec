"""Clocks for one call, inside the process that makes it."""

import time
from collections.abc import Callable
from statistics import median

# Shorter calls are timed in groups, so that reading the clock does not count.
_SHORTEST_SAMPLE = 50e-6


def seconds_for(call: Callable[[], object], repeats: int = 1) -> float:
    """The mean time of `repeats` calls in a row."""
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def median_seconds(call: Callable[[], object], duration: float, least_samples: int = 3) -> float:
    """The median time of a call over about `duration`, after a warm-up that wakes threads and caches."""
    warm_up = _samples(call, duration / 4, repeats=1, least=1)
    repeats = max(1, round(_SHORTEST_SAMPLE / min(warm_up)))
    return median(_samples(call, duration, repeats, least_samples))


def _samples(call: Callable[[], object], duration: float, repeats: int, least: int) -> list[float]:
    deadline = time.perf_counter() + duration
    samples: list[float] = []
    while len(samples) < least or time.perf_counter() < deadline:
        samples.append(seconds_for(call, repeats))
    return samples


def wait_until_quiet(limit: float = 0.5) -> None:
    """Sleeps until this process's other threads have stopped spinning."""
    # Longer than a scheduler tick, at which the time of other threads is accounted.
    interval = 0.005
    deadline = time.perf_counter() + limit
    while time.perf_counter() < deadline:
        before = time.process_time()
        time.sleep(interval)
        if time.process_time() - before < interval / 5:
            return
