"""The cores and the memory that this process may use."""

import math
import os
import sys
from pathlib import Path

from .errors import require

CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def host_memory() -> float:
    """The machine's memory in bytes, or less where a container or `ulimit -v` allows less."""
    if sys.platform == "win32":  # there an allocation that is too large fails at once
        return math.inf
    import resource

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    for path in map(Path, CGROUP_LIMITS):
        if path.exists() and (text := path.read_text().strip()).isdigit():
            limits.append(int(text))
    return min(limit for limit in limits if limit > 0)


def require_memory(needed: float, what: str, cure: str, available: float | None = None) -> None:
    available = host_memory() if available is None else available
    require(
        needed <= available,
        f"{what} would need about {needed / 1e9:,.1f} GB of memory, and there is "
        f"{available / 1e9:,.1f} GB; {cure}",
    )


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # unlike cpu_count, this respects taskset and Slurm
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
