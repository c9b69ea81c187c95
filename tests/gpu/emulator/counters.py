"""What the emulated device has done so far in this process."""

import ctypes
import os
from typing import NamedTuple


class Counters(NamedTuple):
    """device.cpp has the same fields in the same order."""

    operations: int  # kernels, products, copies and fills, including those that a graph replays
    waits: int  # calls that on a card hold the host up until the device has caught up
    captures: int
    replays: int
    device_bytes: int  # allocated now, including what CuPy's pools hold idle
    peak_device_bytes: int
    pinned_bytes: int  # of host memory, allocated now
    modules: int  # loaded, whether compiled afresh or read from CuPy's cache
    allocations: int  # calls of cudaMalloc that gave memory


def counters() -> Counters:
    """Only works in a process that the emulator's bin/run started."""
    device = ctypes.CDLL(os.path.join(os.environ["CUDA_ON_CPU_HOME"], "lib", "libcuda.so.1"))
    values = (ctypes.c_uint64 * len(Counters._fields))()
    device.cuda_on_cpu_counters(values)
    return Counters(*values)
