"""How many threads this process can keep busy."""

import math
import os
from pathlib import Path, PurePosixPath


def available_cores() -> int:
    """The cores that this process may run on, or fewer if its container has a CPU quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(allowed, cpu_quota()))


def cpu_quota(root: Path = Path("/")) -> float:
    """How many CPUs' worth of time Linux's control groups allow: the least of this group's and its ancestors'."""
    quota, mount = math.inf, root / "sys/fs/cgroup"
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]  # versions 1 and 2
        # A container may see only its own group, as the root, under a path that still names the host's.
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            match " ".join(_read(mount / controllers / folder / name) for name in names).split():
                case [time, period] if time.isdecimal():
                    quota = min(quota, int(time) / int(period))
    return quota


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
