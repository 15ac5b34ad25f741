"""How many cores this process can really use."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path


def _quotas(root: Path) -> Iterator[float]:
    """Yield the cores allowed by each of the process's control groups, and by those above."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 2 of cgroups names no controller, and keeps both numbers in one file.
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group = Path(name.lstrip("/"))
        for folder in group, *group.parents:
            # A folder is absent where a container's own group is mounted as the root.
            with contextlib.suppress(OSError):
                home = root / "sys/fs/cgroup" / controllers / folder
                quota, period = " ".join((home / file).read_text() for file in files).split()
                if quota.isdecimal():  # or else "max" or -1, for no limit
                    yield int(quota) / int(period)


@functools.cache
def quota(root: Path = Path("/")) -> float:
    """Return how many cores' worth of time a container allows, rounded up, or inf."""
    try:
        return math.ceil(min(_quotas(root)))
    except (OSError, ValueError):  # another system than Linux, or no limit
        return math.inf


def usable() -> int:
    """Return the least of the cores to run on, the quota and ``OMP_NUM_THREADS``."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    wanted = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(max(1, min(cores or 1, quota(), int(wanted) if wanted.isdecimal() else math.inf)))
