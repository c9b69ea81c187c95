"""Processes that an MPI launcher started, or one process alone."""

from typing import Any

import numpy as np

from ..arrays import Array


class Ranks:
    gpus: Any = None  # NCCL's communicator

    def __init__(self, comm: Any = None) -> None:
        self.comm, self.rank, self.size = comm, getattr(comm, "rank", 0), getattr(comm, "size", 1)

    def everyones(self, value: Any) -> list[Any]:
        """Each rank's value, once all have got this far."""
        return list(self.comm.allgather(value)) if self.comm else [value]

    def firsts(self, make: Any) -> Any:
        """What `make` gives on the first rank, which alone calls it."""
        return self.everyones(None if self.rank else make())[0]

    def total(self, array: Array) -> Array:
        """The sum over the ranks: in place, if `array` is float32."""
        if not self.comm:
            return array
        if isinstance(array, np.ndarray | np.generic):
            from mpi4py import MPI

            self.comm.Allreduce(MPI.IN_PLACE, array := np.asarray(array, np.float32))
            return array
        from cupy.cuda import get_current_stream, nccl

        if self.gpus is None:
            self.gpus = nccl.NcclCommunicator(self.size, self.firsts(nccl.get_unique_id), self.rank)
        array = array.astype(np.float32, copy=False)
        place, stream = array.data.ptr, get_current_stream().ptr
        self.gpus.allReduce(place, place, array.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream)
        return array
