"""A process for each share of the work, in place of a thread, for small networks.

Their products are so small that threads lose a third of the time to Python's and BLAS's locks.
The pool is loky's: Python's own would run the user's script again in every worker.
"""

import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import threading
import weakref
from collections.abc import Iterable
from concurrent.futures import BrokenExecutor
from contextlib import ExitStack, suppress
from functools import lru_cache, partial
from importlib import import_module
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path
from typing import Any

import numpy as np

from ...arrays import Array
from ..backend import Weights, Work
from ..guest import working

ONE_THREAD = {f"{name}_NUM_THREADS": "1" for name in ("OPENBLAS", "MKL", "OMP")}
ONE_THREAD["VECLIB_MAXIMUM_THREADS"] = "1"
ENDING = "SIGINT SIGTERM SIGHUP SIGUSR1 SIGUSR2 SIGXCPU SIGBREAK".split()
ENDING_SIGNALS = [getattr(signal, name) for name in ENDING if hasattr(signal, name)]
idle: dict[int, "Pool"] = {}  # by process, since a forked child cannot use its parent's


class Pool:
    """`count` workers. Row 0 of their shared memory is the weights; the others are gradients."""

    def __init__(self, count: int, size: int, code: dict[str, Any]) -> None:
        from loky import ProcessPoolExecutor  # here, because it slows every command's start

        self.count, self.size, self.code = count, size, code
        self.holds: Any = lambda: None
        self.memory = SharedMemory(create=True, size=4 * size * (count + 1))
        weakref.finalize(self, self.memory.unlink)
        root, name = str(Path(__file__).parents[3]), self.memory.name
        lifeline, self.lifeline = multiprocessing.Pipe(False)

        def start() -> None:  # sent as code: a relative sys.path is lost by a chdir
            sys.path.insert(0, root)
            import_module(__name__).serve(name, lifeline)

        self.executor = ProcessPoolExecutor(count, initializer=start, env=ONE_THREAD)
        # Workers import the files, so they would miss a change made in memory, as in a notebook.
        self.usable = self.executor.submit(code_of, list(code)).result() == code

    def run(self, backend: Any, work: Work, weights: Weights, shares: Any, grads: Any) -> list[Any]:
        """This process takes the first share."""
        size, images = len(weights.params), len(shares[0][0][0])
        if self.holds() is not weights:
            vector(self.memory, 0, size)[:] = weights.params
            self.holds, self.version = weakref.ref(weights), os.urandom(8)
        job = packed(backend.__class__, work, weights.unet), self.version, images
        send = partial(self.executor.submit, run_share, *job)
        futures = [send(shares[row], grads and row) for row in range(1, len(shares))]
        with working():
            results = [backend.run_share(work, weights, images, shares[0], grads and grads[0])]
        for row, future in enumerate(futures, 1):
            results.append(future.result())
            if grads:
                grads[:] = [np.add(grads[0], vector(self.memory, row, size), out=grads[0])]
        return results


def in_processes(backend: Any, work: Work, weights: Weights, shares: Any, grads: Any) -> Any:
    """None where processes cannot serve. A pool is kept, since one takes 0.3 s to start."""
    pool, count, size = idle.pop(os.getpid(), None), len(shares) - 1, len(weights.params)
    if not (pool and pool.count >= count and pool.size >= size and pool.code == backend.code):
        if not (pool := new_pool(count, size, backend.code)):
            return None
    try:
        results = pool.usable and pool.run(backend, work, weights, shares, grads)
    except BaseException as error:
        pool.executor.shutdown(kill_workers=True)  # they may have hours to go
        if isinstance(error, BrokenExecutor):
            raise OSError("a worker process died; --threads 1 needs none") from error
        raise
    idle[os.getpid()] = pool
    return results


def new_pool(count: int, size: int, code: dict[str, Any]) -> Pool | None:
    cramped = os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free < 8 * size * count
    if cramped or multiprocessing.parent_process():  # a pool in a pool would never end
        return None
    with ExitStack() as undo, suppress(OSError, BrokenExecutor, AttributeError):
        if sys.platform != "win32":  # children inherit the mask, so they are safe from the start
            before = signal.pthread_sigmask(signal.SIG_BLOCK, ENDING_SIGNALS)
            undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        return Pool(count, size, code)
    return None


def code_of(modules: Iterable[str]) -> dict[str, Any]:
    """The functions, methods and numbers of these modules, in a form that can be compared."""

    def parts(thing: Any) -> list[Any]:
        values = list(vars(thing).values())
        found = [getattr(v, "__code__", v) for v in values if isinstance(v, (type(parts), float))]
        mine = [v for v in values if isinstance(v, type) and v.__module__ == thing.__name__]
        return found + [parts(kind) for kind in mine]

    return {name: parts(import_module(name)) for name in modules}


def vector(memory: SharedMemory, row: int, size: int) -> Array:
    return np.ndarray(size, np.float32, memory.buf, 4 * size * row)


@lru_cache(maxsize=2)
def packed(*job: Any) -> bytes:
    return bytes(import_module("loky.backend.reduction").dumps(job))


# ---- These run in a worker

worker: dict[str, Any] = {}
unpacked = lru_cache(maxsize=2)(pickle.loads)


def serve(name: str, lifeline: Any) -> None:
    def end_with_the_parent() -> None:
        with suppress(EOFError, OSError):
            lifeline.recv()
        os._exit(0)

    for number in ENDING_SIGNALS:  # the parent finishes the step, and saves
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=end_with_the_parent, daemon=True).start()
    worker.update(memory=SharedMemory(name), settings=working())
    worker["settings"].__enter__()  # for good: this process is our own


def run_share(job: bytes, version: bytes, images: int, shards: Any, row: int | None) -> Any:
    kind, work, unet = unpacked(job)
    shared = partial(vector, worker["memory"], size=unet.layout.size)
    if worker.get("version") != version:
        worker.update(version=version, weights=Weights(unet, shared(0)))
    return kind().run_share(work, worker["weights"], images, shards, row and shared(row))
