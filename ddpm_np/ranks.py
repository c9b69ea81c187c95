"""Data parallelism under mpiexec: each rank works on its part of a batch, and rank 0 writes."""

import importlib
import os
import platform
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from .arrays import Array
from .io import progress
from .io.errors import UserError, require
from .io.machine import available_cores
from .nn.config import UNetConfig
from .nn.network import Inputs, Loss, Network
from .ops.device import find_cupy, select_ops
from .ops.reference import Ops
from .processes import make_network, share_of

SIZE_SETTINGS = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")  # of Open MPI; of MPICH, Intel MPI and srun


class Alone:
    """A process that no launcher started. `Ranks` does the same things together with others."""

    rank, size = 0, 1

    def everyones(self, value: Any) -> list[Any]:
        """Each rank's value, once all have got this far."""
        return [value]

    def select_ops(self, device: str, threads: int | None, precision: str | None) -> Ops:
        return select_ops(device, threads, precision)

    def training_network(self, config: UNetConfig, ops: Ops) -> Network:
        return make_network(config, ops)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        yield


class Ranks(Alone):
    def __init__(self, comm: Any) -> None:
        self.comm, self.rank, self.size = comm, comm.rank, comm.size

    def everyones(self, value: Any) -> list[Any]:
        return list(self.comm.allgather(value))

    def select_ops(self, device: str, threads: int | None, precision: str | None) -> Ops:
        """This rank's share of its machine's cores, or a GPU of its own."""
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        host = platform.node()
        places = self.everyones((host, cores))
        if threads is None:  # the launcher may have bound each rank to cores of its own already
            threads = max(1, available_cores() // places.count((host, cores)))
        if device != "cpu":
            try:
                cuda = find_cupy().cuda
                local_rank = [other for other, _ in places[: self.rank]].count(host)
                cuda.Device(local_rank % cuda.runtime.getDeviceCount()).use()
            except UserError:  # select_ops says why, and only rank 0 need say it
                device = device if self.rank == 0 else "cpu"
        ops = select_ops(device, threads, precision)
        kinds = set(self.everyones(ops.xp is np))
        require(len(kinds) == 1, "some ranks have a GPU and some have none; use --device cpu")
        ops.name += f", on each of {self.size} ranks"
        return ops

    def training_network(self, config: UNetConfig, ops: Ops) -> Network:
        return SharedNetwork(config, ops, self)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """End every rank when one fails. The others would wait for it for ever."""
        try:
            yield
        except (KeyboardInterrupt, SystemExit) as stop:
            time.sleep(0.2)
            self.comm.Abort(getattr(stop, "code", 130))
        except Exception as error:
            time.sleep(2 if self.rank else 0)  # if all fail alike, rank 0 alone is heard
            expected = isinstance(error, UserError | OSError | MemoryError)
            print(f"error: {error}" if expected else traceback.format_exc(), file=sys.stderr)
            sys.stderr.flush()
            time.sleep(0.2)  # the launcher drops what it has not passed on
            self.comm.Abort(2 if expected else 1)


class SharedNetwork(Network):
    """Every rank draws the whole batch, which is cheap, and runs the network on its own rows."""

    def __init__(self, config: UNetConfig, ops: Ops, ranks: Ranks) -> None:
        super().__init__(config, ops)
        self.ranks = ranks
        self.nccl = None if self.ops.xp is np else importlib.import_module("cupy.cuda.nccl")
        if self.nccl:
            cure = "pip install nvidia-nccl-cu13 (or -cu12), and give each rank a GPU of its own"
            require(self.nccl.available, f"training on several GPUs needs NCCL: {cure}")
            name = ranks.everyones(self.nccl.get_unique_id() if ranks.rank == 0 else None)[0]
            self.gpus = self.nccl.NcclCommunicator(ranks.size, name, ranks.rank)

    def gradient(self, params: Array, inputs: Inputs, loss: Loss) -> tuple[Array, Array]:
        batch, rank, size = len(inputs), self.ranks.rank, self.ranks.size
        mine = slice(batch * rank // size, batch * (rank + 1) // size)
        my_loss = share_of(loss, mine, batch)
        total, grad = super().gradient(params, inputs[mine], my_loss)
        return self.all_reduce(self.ops.xp.array(total, np.float32)), self.all_reduce(grad)

    def all_reduce(self, array: Array) -> Array:
        """Sum float32 `array` over the ranks, in place."""
        if self.nccl:
            place, stream = array.data.ptr, self.ops.xp.cuda.get_current_stream().ptr
            kind, operation = self.nccl.NCCL_FLOAT32, self.nccl.NCCL_SUM
            self.gpus.allReduce(place, place, array.size, kind, operation, stream)
        else:
            from mpi4py import MPI

            self.ranks.comm.Allreduce(MPI.IN_PLACE, array)
        return array


@cache
def world() -> Alone:
    sizes = [int(os.environ[setting]) for setting in SIZE_SETTINGS if setting in os.environ]
    if not sizes and "PMIX_RANK" in os.environ:  # srun with PMIx sets neither
        sizes = [int(os.environ.get("SLURM_NTASKS", 1))]
    if max(sizes, default=1) == 1:
        return Alone()
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise UserError("running under mpiexec needs the mpi extra: pip install mpi4py") from error
    require(
        MPI.COMM_WORLD.size in sizes,
        "mpi4py uses another MPI library than this launcher; use the mpiexec that belongs to it",
    )
    if MPI.COMM_WORLD.rank:
        progress.silence()
    return Ranks(MPI.COMM_WORLD)
