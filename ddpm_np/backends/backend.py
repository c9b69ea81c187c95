"""Sharing out work, once for micro-batches, threads, processes and ranks.

Randomness has no state, so "these rows' gradient" and "these images, from noise to the end" are
pure functions. A backend maps one over the rows, and the method knows nothing of it.
"""

import math
import re
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import pairwise, zip_longest
from typing import Any

import numpy as np

from ..arrays import Array
from ..nn.layers import Pass
from ..nn.operations import Ops
from ..nn.unet import UNet
from ..training import Batch, Recipe, State, descend
from .guest import working
from .ranks import Ranks
from .threads import blocks, here, in_threads

Work = Callable[..., Any]  # (a Pass, the same rows of each of several arrays) -> a result
Gradient = Callable[[Array, Batch], tuple[Array, Array, Array]]  # -> loss, gradient, its norm


def split(rows: range, parts: int) -> list[range]:
    """Even parts, the longer ones first."""
    size, longer = divmod(len(rows), parts)
    return [rows[a:b] for a, b in pairwise(i * size + min(i, longer) for i in range(parts + 1))]


def rows_of(arrays: Sequence[Array], rows: range) -> list[Array]:
    return [None if array is None else array[rows.start : rows.stop] for array in arrays]


@lru_cache(maxsize=8)
def load_of(unet: UNet) -> tuple[int, int]:
    """The size of one image's work, in values: all of it, and attention's largest scores."""
    read, scores, config = 0, [0], unet.config
    for name, p in unet.layout.parameters.items():
        level = re.match(r"(?:down|up)\.(\d+)", name)
        depth = int(level[1]) if level else len(config.widths) - 1 if "middle" in name else 0
        pixels = math.prod(config.map_size(depth))
        if len(p.shape) == 4:
            read += pixels * p.shape[2]
        elif name.endswith("qkv.weight"):
            scores.append(p.shape[0] // (config.attention_head_dim or p.shape[0]) * pixels**2)
    return read + sum(scores) // 4, max(scores)


class Weights:
    """Parameters that will not change for a while, and what a backend has derived from them."""

    def __init__(self, unet: Any, params: Array) -> None:
        self.unet, self.params, self.named = unet, params, unet.layout.views(params)
        self.derived: dict[Any, Any] = {}

    def __reduce__(self) -> Any:
        return Weights, (self.unet, self.params)  # another process derives its own


class Backend:
    """The plain operations, on threads. The fast backends override a part of this each."""

    xp: Any = np
    kind = ", plain operations"
    tolerance = 1e-4  # of the start-up comparison
    shard_images = 32  # at most this many images in a shard,
    shard_values = 2**26  # and at most this many values of work
    least_values = 2**21  # with less work each, more threads would only wait for the interpreter

    def __init__(self, threads: int = 1) -> None:
        self.threads, self.ranks = threads, Ranks()
        self.name = f"CPU, {threads} thread{'s' if threads > 1 else ''}{self.kind}"

    def to_device(self, array: Array) -> Array:
        return np.asarray(array)

    def to_host(self, array: Array) -> Array:
        return array

    def begin(self, weights: Weights, grad: Array, images: int) -> Pass:
        """A pass for shards of about this many images, which adds to `grad` unless that is None."""
        return Pass(weights.named, None if grad is None else weights.unet.layout.views(grad), Ops())

    def recorded(self, function: Work) -> Work:
        """Marks a function of a Pass and arrays that does the same work on every call."""
        return function

    # ---- Who takes which rows

    def shard_size(self, unet: UNet, training: bool) -> int:
        values = self.shard_values // 2 if training else self.shard_values  # training keeps more
        return max(1, min(values // load_of(unet)[0], self.shard_images))

    def workers(self, unet: UNet, count: int) -> int:
        return max(1, min(self.threads, count, count * load_of(unet)[0] // self.least_values))

    def shares(self, unet: UNet, count: int, training: bool) -> list[list[range]]:
        """For each worker, its shards: rows few enough to go through the network at once."""
        size = self.shard_size(unet, training)
        shares = split(range(count), self.workers(unet, count))
        return [split(share, math.ceil(len(share) / size)) for share in shares]

    def map(
        self, work: Work, weights: Weights, arrays: Any, grads: Any = None, progress: Any = None
    ) -> list[Any]:
        """The results of `work` on every shard of the host's `arrays`, in order.

        In training, `grads` is left with each worker's gradient. `progress` hears of its pulses.
        """
        count = len(arrays[0])
        shares = self.shares(weights.unet, count, grads is not None)
        if grads is not None:  # kept from step to step, since new memory is slow at first
            grads += [np.empty_like(weights.params) for _ in shares[len(grads) :]]
            del grads[len(shares) :]
        here.listener = progress and (lambda rows: progress(rows * count / shares[0][-1].stop))
        try:
            shards = [[rows_of(arrays, rows) for rows in share] for share in shares]
            results = self.run_shares(work, weights, shards, grads)
        finally:
            here.listener = None
        return [result for share in results for result in share]

    def run_shares(self, work: Work, weights: Weights, shares: Any, grads: Any) -> list[Any]:
        run = partial(self.run_share, work, weights, len(shares[0][0][0]))
        jobs = list(zip_longest(shares, grads or []))
        return in_threads(lambda job: run(*job), jobs, self.threads)

    def run_share(self, work: Work, weights: Weights, images: int, shards: Any, grad: Array) -> Any:
        """`images` is the size of the largest shard, so that all workers choose the same tiles."""
        if grad is not None:
            grad.fill(0)
        run = self.begin(weights, grad, images)
        on_device = ([None if x is None else self.xp.asarray(x) for x in s] for s in shards)
        return [work(run, *shard) for shard in on_device]

    # ---- The two halves of a training step, for `training.train_steps`

    def gradient(self, unet: UNet, loss_and_gradient: Callable[[Pass, Batch], Array]) -> Gradient:
        """For whole batches. Each call overwrites the gradient that the last one returned."""
        work = self.recorded(lambda run, *rows: loss_and_gradient(run, Batch(*rows)))
        grads: list[Array] = []

        def gradient(params: Array, batch: Batch) -> tuple[Array, Array, Array]:
            mine = split(range(len(batch.t)), self.ranks.size)[self.ranks.rank]
            with working():
                loss = sum(self.map(work, Weights(unet, params), rows_of(batch, mine), grads))
                loss, grad = self.ranks.total(loss), self.ranks.total(self.add_up(grads))
                return loss, grad, self.norm(grad)

        return gradient

    def add_up(self, grads: list[Array]) -> Array:
        def add(part: slice) -> None:
            for grad in grads[1:]:
                grads[0][part] += grad[part]

        if grads[1:]:
            self.by_parts(add, grads[0])
        return grads[0]

    def norm(self, grad: Array) -> Array:
        return math.sqrt(sum(self.by_parts(lambda part: float(grad[part] @ grad[part]), grad)))

    @np.errstate(all="ignore")
    def descend(self, state: State, grad: Array, norm: Array, lr: float, recipe: Recipe) -> None:
        descend(state, grad, norm, lr, recipe)

    def by_parts(self, function: Callable[[slice], Any], vector: Array) -> list[Any]:
        """Parts stay in the cache. For a short vector, waking a thread would take longer."""
        parts = blocks(len(vector), 0.5)
        return in_threads(function, parts, min(self.threads, 1 + len(parts) // 8))
