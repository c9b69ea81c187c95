import os
import sys
from pathlib import Path

import pytest

from ddpm_np.io import machine

VERSION_1 = "5:cpu,cpuacct:/job/step\n4:memory:/job/step\n1:name=systemd:/other\n0::/other"
QUOTA, PERIOD, BYTES = "cpu.cfs_quota_us", "cpu.cfs_period_us", "memory.limit_in_bytes"
TREES = {
    "version 2, on a parent": {
        "own": "0::/job/step",
        "job/cpu.max": "250000 100000",
        "job/memory.max": "1000000",
        "job/step/cpu.max": "max 100000",
        "job/step/memory.max": "max",
    },
    "version 2, in Docker": {"own": "0::/", "cpu.max": "300000 100000", "memory.max": "1000000"},
    "version 1, on a parent": {
        "own": VERSION_1,
        f"cpu/job/{QUOTA}": "150000",
        f"cpu/job/{PERIOD}": "50000",
        f"cpu/job/step/{QUOTA}": "-1",
        f"cpu/job/step/{PERIOD}": "100000",
        f"memory/job/{BYTES}": "1000000",
        f"memory/job/step/{BYTES}": "9223372036854771712",
        f"memory/other/{BYTES}": "5",
    },
    "version 1, in Docker": {  # it mounts the container's own group as the root
        "own": VERSION_1,
        f"cpu/{QUOTA}": "300000",
        f"cpu/{PERIOD}": "100000",
        f"memory/{BYTES}": "1000000",
    },
}


@pytest.mark.parametrize("tree", TREES)
def test_a_control_groups_limits(tree, monkeypatch):
    monkeypatch.setattr(machine, "OWN_CGROUPS", Path("own"))
    monkeypatch.setattr(machine, "CGROUPS", Path())
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert machine.available_cores() == 64
    for name, text in TREES[tree].items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text + "\n")
    assert machine.available_cores() == 3
    assert machine.host_memory() == 1e6 or sys.platform == "win32"
