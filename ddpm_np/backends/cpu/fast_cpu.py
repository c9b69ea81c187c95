"""The fast CPU backend: its operations, and processes in place of threads for small networks."""

import re
import sys
import threading
from typing import Any

import numpy as np

from ...arrays import Array
from ...nn.layers import Pass
from ...nn.operations import Geometry, Gradients, rows
from ...nn.unet import UNet
from ...training import Recipe, State, descend
from ..backend import Backend, Weights, Work, load_of
from ..winograd import cheapest_tiling
from .attention import attention_in_blocks, folded
from .convolution import add_bias, conv, conv_backward, transform_filters
from .group_norm import NormOps
from .processes import code_of, in_processes
from .products import matmul

MOST_PARAMETERS = 2**22  # with more, threads lose little, and each process repeats too much
MOST_PROCESSES = 32  # each holds a Python and a NumPy of its own
LEAST_VALUES = 2**18  # of work for one process; with less, the messages cost what it would gain
SHARED = re.compile(r"ddpm_np\.(?!app|io|backends|__main__)")  # modules that workers must agree on


class CpuOps(NormOps):
    """Without `training` nothing is saved. The filters of `weights` are transformed only once."""

    def __init__(self, training: bool = True, weights: Weights | None = None, images: int = 0):
        self.training, self.images = training, images
        self.derived = weights.derived if weights else {}
        self.lasting = {id(weight) for weight in weights.named.values()} if weights else set()

    def conv(self, x: Array, weight: Array, bias: Array, geometry: Geometry) -> tuple[Array, Any]:
        size, channels = (*x.shape[:2], self.images or x.shape[2]), weight.shape[2:]
        tiling = cheapest_tiling(size, *channels, geometry.upsample, self.training, weight.dtype)
        if geometry.stride > 1 or not tiling:
            return super().conv(x, weight, bias, geometry)
        derived = self.derived if id(weight) in self.lasting else {}
        with derived.setdefault((id(weight), "lock"), threading.Lock()):  # the others wait for it
            filters = derived.get(id(weight))
            if not filters or filters.tiling is not tiling or filters.training != self.training:
                filters = derived[id(weight)] = transform_filters(weight, tiling, self.training)
        return conv(x, filters, bias)

    def conv_backward(self, dy: Array, saved: Any, weight: Array, geometry: Geometry) -> Gradients:
        if not isinstance(saved, tuple):
            return super().conv_backward(dy, saved, weight, geometry)
        return *conv_backward(dy, *saved), self.pixel_sums(dy)

    def dense(self, x: Array, weight: Any, bias: Array) -> Array:
        if isinstance(weight, list):  # see `folded`
            parts = [self.dense(x, *layer) if layer else x for layer in weight]
            return np.concatenate(parts, axis=-1) if parts[1:] else parts[0]
        return add_bias(matmul(rows(x), weight).reshape(*x.shape[:-1], -1), bias)

    def attention(self, qkv: Array, heads: int) -> tuple[Array, Any]:
        if self.training:
            return super().attention(qkv, heads)
        return attention_in_blocks(qkv, heads), None


class CpuBackend(Backend):
    kind = ""
    code: Any = None  # as it was at the first call

    def begin(self, weights: Weights, grad: Array, images: int) -> Pass:
        run = super().begin(weights, grad, images)
        run.ops = CpuOps(grad is not None, weights, images)
        if grad is None and weights.unet.config.attention_head_dim is None:
            run.weights = weights.derived["all"] = weights.derived.get("all") or folded(run.weights)
        return run

    def workers(self, unet: UNet, count: int) -> int:
        most = min(self.threads, MOST_PROCESSES, count, count * load_of(unet)[0] // LEAST_VALUES)
        return max(1, most) if unet.layout.size <= MOST_PARAMETERS else super().workers(unet, count)

    def run_shares(self, work: Work, weights: Weights, shares: Any, grads: Any) -> list[Any]:
        if shares[1:] and weights.params.size <= MOST_PARAMETERS and weights.params.itemsize == 4:
            self.code = self.code or code_of(filter(SHARED.match, list(sys.modules)))
            if results := in_processes(self, work, weights, shares, grads):
                return results
        return super().run_shares(work, weights, shares, grads)

    def descend(self, state: State, grad: Array, norm: Array, lr: float, recipe: Recipe) -> None:
        """The method's own, on one part of the vectors at a time."""

        def update(part: slice) -> None:
            params, ema, m, v = state.params[part], state.ema[part], state.m[part], state.v[part]
            descend(State(params, ema, m, v, state.step), grad[part], norm, lr, recipe)

        self.by_parts(update, grad)
