"""Python processes that run functions for this one, over pipes, until it goes away.

multiprocessing would run the user's script again in each, or fork a process that has threads.
"""

import importlib
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import IO, Any

import numpy as np

START = "import sys; sys.path[:] = sys.argv[1:]; from ddpm_np.workers import serve; serve()"
ONE_BLAS_THREAD = {f"{library}_NUM_THREADS": "1" for library in ("OPENBLAS", "MKL", "OMP")}
PIPE_BROKE = EOFError, OSError, pickle.UnpicklingError


class Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return (importlib.import_module, ("numpy",)) if value is np else NotImplemented  # an `xp`


def send(pipe: IO[bytes], message: Any) -> None:
    Pickler(pipe, pickle.HIGHEST_PROTOCOL).dump(message)
    pipe.flush()


class Worker:
    holds: object = None  # what its borrower last left with it

    def __init__(self) -> None:
        self.process: Any = subprocess.Popen(
            [sys.executable, "-c", START, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | ONE_BLAS_THREAD,
            start_new_session=True,  # Ctrl-C is for the parent, which finishes the step
            pipesize=2**18,
        )

    def start(self, function: Callable[..., Any], *args: Any) -> None:
        with self.talking():
            send(self.process.stdin, (function, args))

    def finish(self, answer: Any = None) -> Any:
        """The function's result. On the way, `answer` replies to each `ask_parent`."""
        while True:
            with self.talking():
                kind, content = pickle.load(self.process.stdout)
            if kind == "result":
                return content
            if kind == "error":
                raise content
            reply = answer(*content)
            with self.talking():
                send(self.process.stdin, reply)

    @contextmanager
    def talking(self) -> Iterator[None]:
        try:
            yield
        except PIPE_BROKE as error:
            status = self.stop()
            raise OSError(f"a worker process ended ({status=}); --threads 1 needs none") from error

    def stop(self) -> int:
        self.process.kill()
        self.process.stdout.close()
        with suppress(OSError):
            self.process.stdin.close()
        return int(self.process.wait())


@cache
def idle_workers(pid: int) -> list[Worker]:
    """They are kept, since one takes 0.2 s to start. A forked child gets its own."""
    return []


@contextmanager
def borrowed(count: int) -> Iterator[list[Worker]]:
    idle, workers = idle_workers(os.getpid()), list[Worker]()
    try:
        for _ in range(count):
            workers.append(idle.pop() if idle else Worker())
        yield workers
    except BaseException:  # they may be in the middle of a call
        for worker in workers:
            worker.stop()
        raise
    idle += reversed(workers)


# ---- These run in a worker


def ask_parent(*question: Any) -> Any:
    send(sys.stdout.buffer, ("question", question))
    return pickle.load(sys.stdin.buffer)


def serve() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # a job scheduler signals every process
        signal.signal(number, signal.SIG_IGN)
    with suppress(*PIPE_BROKE):
        while True:
            function, args = pickle.load(sys.stdin.buffer)
            try:
                outcome = "result", function(*args)
            except Exception as error:
                outcome = "error", error
            send(sys.stdout.buffer, outcome)
    os._exit(0)  # without flushing into the broken pipe
