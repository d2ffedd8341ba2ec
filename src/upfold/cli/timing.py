"""Times calls so that rivals are treated alike."""

import statistics
import time
from collections.abc import Callable, Sequence

# A library's threads spin for a while after its last call, on cores that the next library needs.
SETTLE_SECONDS = 0.15


def median_seconds(calls: Sequence[Callable[[], object]], repeats: int, rounds: int = 1) -> list[float]:
    """The median time of each call. They take turns, so that a busy spell on the machine slows them all."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, times in zip(calls, samples, strict=True):
            time.sleep(SETTLE_SECONDS)
            call()  # wakes the threads and fills the caches
            for _ in range(repeats):
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
    return [statistics.median(times) for times in samples]
