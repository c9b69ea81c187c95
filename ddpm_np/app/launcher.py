"""A job as its launcher sees it: the ranks that mpiexec or srun started, and how they end."""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from ..backends.cpu.processes import ENDING_SIGNALS
from ..backends.guest import working
from ..backends.ranks import Ranks
from ..io import progress
from ..io.errors import UserError, require

SIZE_SETTINGS = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")  # of Open MPI; of MPICH, Intel MPI and srun


def slurm_tasks() -> int:
    """How many copies of this process srun started. Of a shell's child there is only one."""
    env = os.environ
    if "SLURM_PTY_PORT" in env and env.get("SLURM_TASK_PID") != str(os.getpid()):
        return 1
    in_step = "SLURM_STEP_ID" in env or "PMIX_RANK" in env  # sbatch alone sets SLURM_NTASKS too
    return int(env.get("SLURM_STEP_NUM_TASKS", env.get("SLURM_NTASKS", 1) if in_step else 1))


@cache
def world() -> Ranks:
    sizes = [int(os.environ[setting]) for setting in SIZE_SETTINGS if setting in os.environ]
    by_mpiexec = "OMPI_COMM_WORLD_SIZE" in os.environ or "MPI_LOCALNRANKS" in os.environ
    if not by_mpiexec and ("SLURM_PTY_PORT" in os.environ or not sizes):
        sizes = [slurm_tasks()] if sizes or "PMIX_RANK" in os.environ else []
    if max(sizes, default=1) == 1:
        return Ranks()
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise UserError("running under mpiexec needs the mpi extra: pip install mpi4py") from error
    problem = "mpi4py uses another MPI library than this launcher; use its own mpiexec"
    require(MPI.COMM_WORLD.size in sizes, problem)
    if MPI.COMM_WORLD.rank:
        progress.silence()
    return Ranks(MPI.COMM_WORLD)


def require_one_job(ranks: Ranks, **parts: Any) -> None:
    """Ranks add their work together, which is right only if all were asked for the same."""
    with np.printoptions(floatmode="unique"):  # of a large array, this shows the corners
        parts = {name: repr(part) for name, part in parts.items()}
    everyones = ranks.everyones(parts)
    differing = [name for name in parts if any(one[name] != parts[name] for one in everyones)]
    problem = f"the ranks share one job, but differ in its {' and '.join(differing)}"
    require(not differing, f"{problem}; give all the same call and files, or start separate jobs")


@contextmanager
def job() -> Iterator[Ranks]:
    """Every rank ends when one fails. The others would wait for it for ever."""
    ranks = world()
    try:
        with working():
            yield ranks
    except BaseException as error:
        if ranks.size == 1:
            raise
        expected, status = isinstance(error, UserError | OSError | MemoryError), 1
        if isinstance(error, Exception):
            time.sleep(2 if ranks.rank else 0)  # if all fail alike, rank 0 alone is heard
            print(f"error: {error}" if expected else traceback.format_exc(), file=sys.stderr)
            sys.stderr.flush()
        else:
            status = getattr(error, "code", 130)
        time.sleep(0.2)  # the launcher drops what it has not passed on
        ranks.comm.Abort(2 if expected else status)


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields the signals caught. They wait for the run to be saved; a second Ctrl-C does not."""
    caught: list[int] = []

    def catch(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in caught:
            raise KeyboardInterrupt
        caught.append(number)

    in_main_thread = threading.current_thread() is threading.main_thread()  # others get no signals
    fatal = {n for n in ENDING_SIGNALS if signal.getsignal(n) == signal.SIG_DFL}  # not under nohup
    numbers = fatal | {signal.SIGINT, signal.SIGTERM} if in_main_thread else set()
    before = {number: signal.signal(number, catch) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if caught:
        raise KeyboardInterrupt if caught[0] == signal.SIGINT else SystemExit(128 + caught[0])
