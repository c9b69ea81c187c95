"""The cores and the memory that this process may use."""

import math
import os
import sys
from contextlib import suppress
from pathlib import Path

from .errors import require

OWN_CGROUPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
FEWER = "use fewer or smaller images, or a uint8 .npy, which is read from the disk as needed"


def cgroup_limits(controller: str, *files: str) -> list[list[int]]:
    """The numbers in `files`, for this process's control group and each above it that has any."""
    limits = []
    with suppress(OSError):  # only Linux has them
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controller in (controllers or controller).split(","):  # version 2 names none
                tree, own = CGROUPS / (controllers and controller), Path(group.lstrip("/"))
                for folder in (own, *own.parents):
                    paths = filter(Path.exists, (tree / folder / file for file in files))
                    limits.append(" ".join(map(Path.read_text, paths)).split())
    return [list(map(int, words)) for words in limits if words and words[0] not in ("max", "-1")]


def host_memory() -> float:
    """The machine's memory in bytes, or less where a container or `ulimit -v` allows less."""
    if sys.platform == "win32":  # there an allocation that is too large fails at once
        return math.inf
    import resource

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    limits += [limit for (limit,) in cgroup_limits("memory", "memory.max", "memory.limit_in_bytes")]
    return min(limit for limit in limits if limit > 0)


def require_memory(needed: float, what: str, cure: str = FEWER, available: float = 0) -> None:
    available = available or host_memory()
    problem = f"{what} would need about {needed / 1e9:,.1f} GB of memory"
    require(needed <= available, f"{problem}, and there is {available / 1e9:,.1f} GB; {cure}")


def available_cores() -> int:
    """Unlike cpu_count, this respects taskset, Slurm and `docker --cpus`."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = cgroup_limits("cpu", "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min([cores or 1, *(math.ceil(quota / period) for quota, period in quotas)])
