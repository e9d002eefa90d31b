"""The cores and memory that this process may use: affinity, cgroups and an enclosing worker."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """The cores that affinity, cgroup quotas and an enclosing gpujobs worker allow."""
    limits = [len(os.sched_getaffinity(0))]
    if (enclosing := os.environ.get("GPUJOBS_CORES", "")).isdecimal():
        limits.append(int(enclosing))
    for folder in cgroup_folders("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # the other cgroup version, or "max"
                quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
                if quota > 0:
                    limits.append(math.ceil(quota / period))
    return max(1, min(limits))


def usable_memory() -> int:
    """The bytes of host memory that are free for us, within any cgroup limit (as Slurm sets)."""
    import psutil

    return min(psutil.virtual_memory().available, memory_limit())


def memory_limit() -> int:
    """The bytes of host memory that we may use when nobody else does."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in cgroup_folders("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int((folder / name).read_text()))
    return min(limits)


def cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, any of which may hold a limit."""
    with suppress(OSError):
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (CGROUP_ROOT / controllers / folder for folder in (own, *own.parents))
