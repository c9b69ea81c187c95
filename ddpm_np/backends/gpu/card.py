"""The GPU backend: shards that fit the card, and on the fast tier graphs and loss scaling."""

import math
from collections.abc import Callable
from copy import copy
from functools import cache
from typing import Any

import numpy as np

from ... import adam, ema
from ...arrays import Array
from ...nn.layers import Pass
from ...nn.unet import UNet
from ...training import Batch, Recipe, State
from ..backend import Backend, Gradient, Weights, Work, load_of
from .fast_gpu import GpuOps
from .graphs import Replay, first_line

PATIENCE = 1000  # steps between doublings of the loss scale


class PlainGpu(Backend):
    """The plain operations on CuPy. Data stays on the host, and goes over a shard at a time."""

    shard_images = 256
    bytes_per_value = 64  # twice what training keeps for each value that a convolution reads

    def __init__(self, cupy: Any, say: Callable[[str], None] = print) -> None:
        super().__init__()
        self.xp, self.name = cupy, "GPU, plain CuPy"
        self.say = cache(say)  # once, though every preview may meet the same trouble
        self.fitting: dict[Any, int] = {}  # images in a shard

    def to_device(self, array: Array) -> Array:
        if isinstance(array, self.xp.ndarray):
            return array
        copied = self.xp.empty(array.shape, array.dtype)
        copied.set(np.ascontiguousarray(array))  # `asarray` would keep a pinned copy on the host
        return copied

    def to_host(self, array: Array) -> Array:
        return self.xp.asnumpy(array)

    def shard_size(self, unet: UNet, training: bool) -> int:
        """Chosen at first use, when the weights and the optimiser are on the card already."""
        if (key := (unet.config, training)) not in self.fitting:
            self.xp.get_default_memory_pool().free_all_blocks()
            fit = self.xp.cuda.runtime.memGetInfo()[0] // (self.bytes_per_value * load_of(unet)[0])
            self.fitting[key] = max(1, min(fit * (1 if training else 4), self.shard_images))
        return self.fitting[key]

    def map(
        self, work: Work, weights: Weights, arrays: Any, grads: Any = None, progress: Any = None
    ) -> Any:
        """Work that runs out of memory has changed nothing, so it is repeated in smaller shards."""
        key = weights.unet.config, grads is not None
        while True:
            size = len(self.shares(weights.unet, len(arrays[0]), grads is not None)[0][0])
            try:
                return super().map(work, weights, arrays, grads, progress)
            except MemoryError as error:
                if size == 1:
                    del self.fitting[key]  # there may be room later
                    reason = f"one image at a time does not fit on the GPU: {first_line(error)}"
                    raise MemoryError(reason) from None
            self.fitting[key] = size // 2
            self.say(f"Out of GPU memory; trying {size // 2} at a time")

    def norm(self, grad: Array) -> Array:
        return np.sqrt((grad * grad).sum())


class FastGpu(PlainGpu):
    """No step waits for the card."""

    def __init__(self, cupy: Any, precision: str, say: Callable[[str], None] = print) -> None:
        super().__init__(cupy, say)
        self.ops = GpuOps(cupy, precision)
        self.name, self.bytes_per_value = f"GPU, {self.ops.dtype}", 12 * self.ops.dtype.itemsize
        self.tolerance = 3e-2 if precision == "fp16" else 1e-3

    def begin(self, weights: Weights, grad: Array, images: int) -> Pass:
        run = super().begin(weights, grad, images)
        run.ops = ops = copy(self.ops)
        ops.filters = weights.derived if grad is None else None
        ops.in_use = weights.params, grad, ops.filters
        return run

    def recorded(self, function: Work) -> Work:
        return Replay(self.xp, function, self.say)

    def gradient(self, unet: UNet, loss_and_gradient: Callable[[Pass, Batch], Array]) -> Gradient:
        """Gradients are too small for float16, so backward runs on a multiple of the loss."""
        if self.ops.dtype != np.float16:
            return super().gradient(unet, loss_and_gradient)
        scale, steps = self.xp.empty((), np.float32), 0
        scaled = super().gradient(
            unet, lambda run, b: loss_and_gradient(run, b._replace(weight=b.weight * scale))
        )

        def gradient(params: Array, batch: Batch) -> tuple[Array, Array, Array]:
            nonlocal steps
            # At first L_simple's gradient by the output is made about 1. Other losses need less.
            for shrink in () if steps else (0, 8, 16, 24):
                scale.fill(2.0 ** (batch.x_0.size.bit_length() - 1 - shrink))
                if math.isfinite((results := scaled(params, batch))[2]):
                    break
            loss, grad, norm = scaled(params, batch) if steps else results
            grad /= scale
            loss, norm, steps = loss / scale, norm / scale, steps + 1
            growth = np.float32(1 if steps % PATIENCE else 2)  # a step that overflowed is skipped
            scale[...] = scale * np.where(np.isfinite(norm), growth, np.float32(0.5))
            return loss, grad, norm

        return gradient

    def descend(self, state: State, grad: Array, norm: Array, lr: float, recipe: Recipe) -> None:
        vectors, step = (grad, state.params, state.ema, state.m, state.v), state.step
        numbers = [recipe.max_norm, lr, adam.EPSILON, 1 - ema.ramped_decay(step, recipe.ema_decay)]
        numbers += [1 - beta**power for beta in (adam.BETA1, recipe.beta2) for power in (1, step)]
        self.ops.kernels.get("descend", "descend")(grad.size, *vectors, norm, *map(float, numbers))
