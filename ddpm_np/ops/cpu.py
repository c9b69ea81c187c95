"""The fast CPU backend: Winograd convolution, GroupNorm in few passes, and a thread per shard."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..arrays import Array
from .allocator import keep_freed_memory
from .attention import Folded, attention_in_blocks, fold
from .convolution import Filters, add_bias, conv, conv_backward, transform_filters
from .group_norm import group_norm, group_norm_backward
from .reference import ConvInputs, Dropout, Geometry, Item, Norm, Ops, Result, rows
from .threads import Threads, blocks
from .winograd import cheapest_tiling


class CpuOps(Ops):
    def __init__(self, threads: int) -> None:
        super().__init__(np)
        self.workers = threads
        self.threads = Threads(threads)
        self.name = f"CPU, {threads} thread{'s' * (threads > 1)}"
        keep_freed_memory()

    # ---- Convolution: a quarter of the multiplications

    def prepare(self, weights: dict[str, Array], convs: ConvInputs, training: bool) -> Any:
        def prepare_one(name: str) -> Array | Filters:
            weight, (geometry, size) = weights[name], convs[name]
            if geometry.stride > 1:
                return weight
            c_in, c_out = weight.shape[2:]
            tiling = cheapest_tiling(size, c_in, c_out, geometry.upsample, training, weight.dtype)
            return transform_filters(weight, tiling, training) if tiling else weight

        return weights | dict(zip(convs, self.map(prepare_one, list(convs)), strict=True))

    def conv(
        self, x: Array, weight: Any, bias: Array, residual: Array | None, geometry: Geometry
    ) -> tuple[Array, Any]:
        if not isinstance(weight, Filters):
            return super().conv(x, weight, bias, residual, geometry)
        return conv(self.threads, x, weight, bias, residual)

    def conv_backward(
        self, dy: Array, saved: Any, weight: Any, geometry: Geometry
    ) -> tuple[Array, Array, Array]:
        if not isinstance(weight, Filters):
            return super().conv_backward(dy, saved, weight, geometry)
        return *conv_backward(self.threads, dy, saved, weight), self.pixel_sums(dy)

    # ---- Dense layers and attention

    def dense(self, x: Array, weight: Any, bias: Array) -> Array:
        if isinstance(weight, Folded):
            return weight.apply(self.dense, x)
        y = self.threads.matmul(rows(x), weight).reshape(*x.shape[:-1], -1)
        add_bias(y, bias)
        return y

    def dense_backward(self, dy: Array, x: Array, weight: Array) -> tuple[Array, Array, Array]:
        dy, matmul = rows(dy), self.threads.matmul
        return matmul(dy, weight.T).reshape(x.shape), matmul(rows(x).T, dy), self.column_sums(dy)

    def attention(self, qkv: Array, heads: int, save: bool = True) -> tuple[Array, Any]:
        if save:
            return super().attention(qkv, heads)
        return attention_in_blocks(self.threads, qkv, heads), None

    def fold_attention(self, weights: dict[str, Any], layers: Sequence[Sequence[str]]) -> None:
        folded = self.map(lambda names: fold(*(weights[name] for name in names)), layers)
        for (qkv, _, out, _), (first, last) in zip(layers, folded, strict=True):
            weights[qkv], weights[out] = first, last

    # ---- GroupNorm

    def group_norm(
        self, x: Array, gamma: Array, beta: Array, norm: Norm, dropout: Dropout | None, save: bool
    ) -> tuple[Array, Any]:
        return group_norm(self.threads, x, gamma, beta, norm, dropout, save)

    def group_norm_backward(
        self, dy: Array, saved: Any, gamma: Array, norm: Norm, plus: Array | None = None
    ) -> tuple[Array, Array, Array]:
        return group_norm_backward(self.threads, dy, saved, gamma, norm, plus)

    # ---- Threads

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        return self.threads.map(function, items)

    def elementwise(
        self, update: Callable[..., None], vectors: Sequence[Array], *args: Any
    ) -> None:
        parts = blocks(len(vectors[0]), 0.5)  # twice as long: an update is many calls of NumPy
        self.map(lambda part: update([v[part] for v in vectors], *args), parts)

    def norm(self, vector: Array) -> Array:
        parts = [vector[part] for part in blocks(len(vector))]
        return math.sqrt(sum(self.map(lambda part: float(part @ part), parts)))
