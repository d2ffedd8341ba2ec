"""What is known about the machine, and about other work on it."""

import os
import platform
import time
from pathlib import Path


def processor_name() -> str:
    description = Path("/proc/cpuinfo")
    lines = description.read_text().splitlines() if description.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor() or platform.machine()


class OtherLoad:
    """The cores kept busy by other programs. Our children count as ours only once they have ended."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._seconds_before = _seconds_used_by_others()

    def mean_cores(self) -> float | None:
        seconds = _seconds_used_by_others()
        if seconds is None or self._seconds_before is None:
            return None
        return max(0, (seconds - self._seconds_before) / (time.perf_counter() - self._started))


def _seconds_used_by_others() -> float | None:
    counters = Path("/proc/stat")
    if not counters.exists():
        return None
    user, nice, system, _idle, _waiting, _irq, _softirq, stolen = map(int, counters.read_text().split()[1:9])
    return (user + nice + system + stolen) / os.sysconf("SC_CLK_TCK") - sum(os.times()[:4])
