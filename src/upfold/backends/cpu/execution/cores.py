"""How many cores this process can keep busy."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def usable_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *map(math.ceil, _quotas(root))])


def _quotas(root: Path) -> Iterator[float]:
    """Those of the process's control groups and of all above them, in cores."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            # The first version of control groups names its controllers, and the second does not.
            mount, files = (
                ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]) if controllers else ("", ["cpu.max"])
            )
            # A container may see only its own group, mounted at the top.
            group = PurePosixPath(path.lstrip("/"))
            for folder in (root / "sys/fs/cgroup" / mount / part for part in (group, *group.parents)):
                # Without a quota, a file says "max" or -1.
                with suppress(OSError, ValueError):
                    quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                    if quota > 0:
                        yield quota / period
