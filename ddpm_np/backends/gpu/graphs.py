"""Recording a function's launches once as a CUDA graph, and replaying them with one call."""

import gc
import weakref
from collections.abc import Callable
from typing import Any

from ...arrays import Array

MOST_GRAPHS = 3  # even shards have two sizes, and the last batch may have a third


def first_line(error: Exception) -> str:
    return next((line for line in str(error).splitlines() if line.strip("= ")), repr(error))


class Replay:
    """Calls function(run, *arrays) directly at first, which compiles; then records and replays.

    The function returns one array. A graph holds addresses, so other weights start it afresh.
    """

    def __init__(self, xp: Any, function: Callable[..., Array], say: Callable[[str], None]) -> None:
        self.xp, self.function, self.say, self.recordable = xp, function, say, True
        self.in_use: Any = ()
        self.seen: set[Any] = set()
        self.graphs = Graphs(xp.cuda)

    def __call__(self, run: Any, *arrays: Array) -> Array:
        key = tuple(None if x is None else (x.shape, x.dtype) for x in arrays)
        if list(map(id, run.ops.in_use)) != list(map(id, self.in_use)):
            self.in_use, self.seen = run.ops.in_use, set()
        if key not in self.seen or len({key, *self.graphs}) > MOST_GRAPHS:
            self.graphs = Graphs(self.xp.cuda)  # which also makes room for a direct call
        if key in self.seen and key not in self.graphs and self.recordable:
            try:
                self.graphs[key] = self.record(run, arrays)
            except (MemoryError, RuntimeError) as error:  # nothing has run
                self.say(f"Going on without CUDA graphs, more slowly: {first_line(error)}")
                self.recordable, self.graphs = False, Graphs(self.xp.cuda)
                run.saved.clear()
        if key not in self.graphs:
            output = self.function(run, *arrays)
            self.seen.add(key)
            return output
        graph, inputs, output = self.graphs[key]
        for buffer, array in zip(inputs, arrays, strict=True):
            if array is not None:
                buffer[...] = array
        graph.launch()
        return output.copy()  # the next replay overwrites it

    def record(self, run: Any, arrays: tuple[Array, ...]) -> tuple[Any, list[Array], Array]:
        cuda, inputs = self.xp.cuda, [None if x is None else x.copy() for x in arrays]
        gc.collect()  # so that no older graph is destroyed in the middle of this recording
        self.xp.get_default_memory_pool().free_all_blocks()  # what the direct call used
        with self.graphs.stream as stream, cuda.using_allocator(self.graphs.pool.malloc):
            stream.begin_capture()
            try:
                output = self.function(run, *inputs)
            finally:
                graph = stream.end_capture()
        return graph, inputs, output


class Graphs(dict[Any, Any]):
    """Graphs, and their memory. A pool may free blocks that a graph still uses, and since CuPy 14.1
    a dropped pool never frees the others. So the blocks belong to this, and the pool borrows them.
    """

    def __init__(self, cuda: Any) -> None:
        blocks: list[Any] = []

        def lend(size: int) -> Any:
            blocks.append(block := cuda.Memory(size))
            return cuda.MemoryPointer(cuda.UnownedMemory(block.ptr, size, None, block.device_id), 0)

        self.pool, self.stream = cuda.MemoryPool(lend), cuda.Stream(non_blocking=True)
        weakref.finalize(self, blocks.clear).atexit = False
