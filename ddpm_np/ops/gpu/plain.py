"""The plain tier: the reference operations on CuPy, in shards that fit the card."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from ...arrays import Array
from ...io.errors import UserError
from ..reference import Ops, Result

LESS_MEMORY = "free the memory of other programs (see nvidia-smi), or use a smaller network"


class PlainOps(Ops):
    name = "GPU, plain CuPy"
    shard_images = 256
    bytes_per_value = 64  # twice what training keeps for each value that a convolution reads

    def __init__(self, xp: Any) -> None:
        super().__init__(xp)
        xp.get_default_memory_pool().free_all_blocks()
        self.shard_values = xp.cuda.runtime.memGetInfo()[0] // self.bytes_per_value
        self.last_shard = 1  # images

    def shards(self, batch: int, values_per_image: int) -> list[list[slice]]:
        shards = super().shards(batch, values_per_image)
        self.last_shard = shards[0][0].stop
        return shards

    def replayable(self, function: Callable[..., Result]) -> Callable[..., Result]:
        """Nothing is recorded here, but a call that runs out of memory is tried again."""

        def in_smaller_shards(*args: Any) -> Result:
            while True:
                try:
                    return function(*args)
                except MemoryError as error:
                    if self.last_shard == 1:
                        raise UserError(
                            f"one image at a time does not fit on the GPU ({first_line(error)}); "
                            f"use smaller images, {LESS_MEMORY}"
                        ) from None
                self.shard_images = self.last_shard = self.last_shard // 2
                print(f"Out of GPU memory; trying {self.last_shard} at a time", file=sys.stderr)

        return in_smaller_shards

    def elementwise(
        self, update: Callable[..., None], vectors: Sequence[Array], *args: Any
    ) -> None:
        try:
            update(vectors, *args)
        except MemoryError:  # half done, so the step must not be tried again
            raise UserError(f"the optimiser does not fit on the GPU; {LESS_MEMORY}") from None


def first_line(error: Exception) -> str:
    return next((line for line in str(error).splitlines() if line.strip("= ")), repr(error))
