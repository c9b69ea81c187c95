"""The settings that speed needs. They are the calling program's, so they hold only during work."""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

ROW_BUFFER = 1024  # NumPy copies a broadcast row that is shorter than its buffer, 8,192 by default
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3  # from glibc's malloc.h
LIBRARIES: Any = None if sys.platform == "win32" else ctypes.CDLL(None)  # all that are loaded
lock, shared, users = threading.Lock(), ExitStack(), list[None]()


@cache
def blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@cache
def keeper(pid: int) -> ThreadPoolExecutor:
    """threadpoolctl lets only the thread that set OpenBLAS's limit lift it, so one does both."""
    return ThreadPoolExecutor(1)


@contextmanager
def working() -> Iterator[None]:
    """The first thread in changes the settings of the process, and the last one out undoes that."""
    with lock:
        if not users:
            keeper(os.getpid()).submit(shared.enter_context, in_this_thread()).result()
            tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
            if hasattr(LIBRARIES, "gnu_get_libc_version") and not tuned:
                shared.enter_context(keeping_freed_memory())
        users.append(None)
    try:
        with in_this_thread():
            yield
    finally:
        with lock:
            users.pop()
            if not users:
                keeper(os.getpid()).submit(shared.close).result()


@contextmanager
def in_this_thread() -> Iterator[None]:
    """One BLAS thread, and no warnings: callers test results, and Accelerate's are false."""
    with blas().limit(limits=1), np.errstate(all="ignore"), ExitStack() as undo:
        np.setbufsize(ROW_BUFFER)  # errstate puts it back
        if hasattr(LIBRARIES, "BLASSetThreading"):  # Accelerate, which threadpoolctl cannot limit
            undo.callback(LIBRARIES.BLASSetThreading, LIBRARIES.BLASGetThreading())
            LIBRARIES.BLASSetThreading(1)
        yield


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """glibc returns freed arrays to the system, and faulting them in again slows a step."""
    started = time.perf_counter()
    LIBRARIES.mallopt(M_MMAP_THRESHOLD, 2**25)
    LIBRARIES.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    LIBRARIES.mallopt(M_TOP_PAD, 2**26)  # a whole heap, or those of other threads are still dropped
    yield
    LIBRARIES.mallopt(M_TRIM_THRESHOLD, 2**26)  # glibc's own choice, once it has seen large arrays
    LIBRARIES.mallopt(M_TOP_PAD, 2**17)
    if time.perf_counter() - started > 2:  # short work is likely to be repeated
        LIBRARIES.malloc_trim(0)
