"""The fast tier: cuBLAS for products, fused kernels for the rest, and steps replayed as graphs.

Feature maps are stored in float16, or float32 if asked. Parameters and their gradients, statistics,
attention scores, the time embedding and the first convolution are always float32.
"""

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...adam import BETA1, EPSILON
from ...arrays import Array
from ...rng import chance_threshold
from ...training import descend
from ..reference import ConvInputs, Dropout, Geometry, Norm, Result, by_head, rows
from .blas import Blas
from .convolution import Convolution
from .graphs import Replay
from .launch import BUSY, WARP, Kernels, cut_strips
from .loss_scale import LossScale
from .plain import PlainOps


class FastOps(PlainOps):
    def __init__(self, xp: Any, precision: str = "fp16", graphs: bool = True) -> None:
        half = precision == "fp16"
        self.dtype = np.dtype(np.float16 if half else np.float32)
        self.name, self.graphs = f"GPU, {self.dtype}", graphs
        self.bytes_per_value = 12 * self.dtype.itemsize
        super().__init__(xp)
        self.kernels, self.blas = Kernels(xp), Blas(xp)
        self.convolution = Convolution(self.kernels, self.blas, self.dtype)
        self.loss_scale = LossScale(self.kernels) if half else None

    def stored(self, x: Array) -> Array:
        """As the kernels want it, which inside the network it already is. Only maps are halved."""
        return x.astype(self.dtype if x.ndim == 4 else np.float32, order="C", copy=False)

    # ---- Layers

    def dense(self, x: Array, weight: Array, bias: Array) -> Array:
        x = self.stored(x)
        y = self.blas.matmul(rows(x), weight.astype(x.dtype, copy=False))
        lanes, _, threads = cut_strips(*y.shape)
        self.kernels.get("columns", "add_bias", y.dtype, lanes)(threads, y, bias, *y.shape)
        return y.reshape(*x.shape[:-1], -1)

    def dense_backward(self, dy: Array, x: Array, weight: Array) -> tuple[Array, Array, Array]:
        x, dy = self.stored(x), rows(self.stored(dy))
        dx = self.blas.matmul(dy, weight.astype(x.dtype, copy=False).T).reshape(x.shape)
        return dx, self.blas.matmul(rows(x).T, dy, np.float32), self.column_sums(dy)

    def conv(
        self, x: Array, weight: Any, bias: Array, residual: Array | None, geometry: Geometry
    ) -> tuple[Array, Any]:
        residual = None if residual is None else self.stored(residual)
        return self.convolution.forward(x, weight, bias, residual, geometry)

    def conv_backward(
        self, dy: Array, saved: Any, weight: Any, geometry: Geometry
    ) -> tuple[Array, Array, Array]:
        dy = self.stored(dy)
        return *self.convolution.backward(dy, saved, weight, geometry), self.pixel_sums(dy)

    def group_norm(
        self, x: Array, gamma: Array, beta: Array, norm: Norm, dropout: Dropout | None, save: bool
    ) -> tuple[Array, Any]:
        x, (H, W, N, C) = self.stored(x), x.shape
        lanes, strips, threads = cut_strips(H * W, N * C, C)
        silu, drops = int(norm.silu), int(dropout is not None)
        kernel = partial(
            self.kernels.get, "group_norm", dtype=x.dtype, lanes=lanes, SILU=silu, DROPOUT=drops
        )
        sizes = H * W, N, C, C // norm.groups
        sums = self.xp.empty((strips, N, 2, C), np.float32)
        statistics, y = self.xp.empty((N, norm.groups, 2), np.float32), self.xp.empty_like(x)
        mask: tuple[Any, ...] = None, 0, 0, 1.0
        if dropout:
            rate, random, label = dropout
            mask = random.keys, label, chance_threshold(rate), 1 / (1 - rate)
        layer = x, statistics, gamma, beta, *mask, *sizes

        kernel("norm_sums")(threads, x, sums, *sizes)
        warps = N * norm.groups * WARP
        kernel("norm_statistics")(warps, x, sums, statistics, float(norm.eps), strips, *sizes)
        kernel("norm_apply")(threads, *layer, y)
        return y, (kernel, threads, strips, layer, sizes)

    def group_norm_backward(
        self, dy: Array, saved: Any, gamma: Array, norm: Norm, plus: Array | None = None
    ) -> tuple[Array, Array, Array]:
        kernel, threads, strips, layer, sizes = saved
        dy, (N, C) = self.stored(dy), dy.shape[2:]
        sums = self.xp.empty((strips, N, 2, C), np.float32)
        via, dx = self.xp.empty((N, norm.groups, 2), np.float32), self.xp.empty_like(dy)

        kernel("norm_backward_sums")(threads, *layer, dy, sums)
        kernel("norm_backward_means")(N * norm.groups * WARP, sums, gamma, via, strips, *sizes)
        plus = None if plus is None else self.stored(plus)
        kernel("norm_backward_apply")(threads, *layer, dy, via, plus, dx)
        totals = self.column_sums(sums.reshape(-1, 2 * C))
        return dx, totals[C:], totals[:C]

    def attention(self, qkv: Array, heads: int, save: bool = True) -> tuple[Array, Any]:
        qkv, (H, W, N, width) = self.stored(qkv), qkv.shape
        y = self.xp.empty((H, W, N, width // 3), qkv.dtype)
        (q, k, v), (out,) = by_head(qkv, 3, heads), by_head(y, 1, heads)
        scores = self.xp.empty((N, heads, H * W, H * W), np.float32)
        p = self.xp.empty(scores.shape, qkv.dtype)
        self.matmul_heads(scores, q, k.swapaxes(2, 3), q.shape[-1] ** -0.5)
        self.kernels.get("softmax", "softmax", p.dtype)(len(rows(p)) * WARP, scores, p, H * W)
        self.matmul_heads(out, p, v)
        return y, (qkv, p)

    def attention_backward(self, dy: Array, saved: Any, heads: int) -> Array:
        qkv, p = saved
        dqkv, dscores = self.xp.empty_like(qkv), self.xp.empty_like(p)
        dp = self.xp.empty(p.shape, np.float32)
        (q, k, v), (dq, dk, dv) = by_head(qkv, 3, heads), by_head(dqkv, 3, heads)
        (dout,) = by_head(self.stored(dy), 1, heads)
        self.matmul_heads(dv, p.swapaxes(2, 3), dout)
        self.matmul_heads(dp, dout, v.swapaxes(2, 3))
        kernel = self.kernels.get("softmax", "softmax_backward", p.dtype)
        kernel(len(rows(p)) * WARP, dp, p, dscores, p.shape[-1])
        self.matmul_heads(dq, dscores, k, q.shape[-1] ** -0.5)
        self.matmul_heads(dk, dscores.swapaxes(2, 3), q, q.shape[-1] ** -0.5)
        return dqkv

    def matmul_heads(self, out: Array, a: Array, b: Array, scale: float = 1) -> None:
        """cuBLAS takes one batch axis, so loop over the shorter of (N, heads)."""
        if out.shape[1] < out.shape[0]:
            out, a, b = (x.swapaxes(0, 1) for x in (out, a, b))
        for i in range(len(out)):
            self.blas.matmul_into(out[i], a[i], b[i], scale)

    def concatenate(self, h: Array, skip: Array) -> Array:
        split, rest = h.shape[-1], skip.shape[-1]
        y = self.xp.empty((*h.shape[:-1], split + rest), self.dtype)
        self.copy_channels(self.stored(h), 0, y, 0, split)
        self.copy_channels(self.stored(skip), 0, y, split, rest)
        return y

    def concatenate_backward(self, dy: Array, h_channels: int) -> tuple[Array, Array]:
        dy, rest = self.stored(dy), dy.shape[-1] - h_channels
        dh, dskip = (self.xp.empty((*dy.shape[:-1], C), dy.dtype) for C in (h_channels, rest))
        self.copy_channels(dy, 0, dh, 0, h_channels)
        self.copy_channels(dy, h_channels, dskip, 0, rest)
        return dh, dskip

    def copy_channels(self, x: Array, x_start: int, y: Array, y_start: int, count: int) -> None:
        pixels, x_width, y_width = math.prod(x.shape[:-1]), x.shape[-1], y.shape[-1]
        lanes, _, threads = cut_strips(pixels, count, x_width, x_start, y_width, y_start)
        kernel = self.kernels.get("columns", "copy_columns", x.dtype, lanes)
        kernel(threads, x, x_width, x_start, y, y_width, y_start, pixels, count)

    def column_sums(self, matrix: Array) -> Array:
        lanes, strips, threads = cut_strips(*matrix.shape)
        kernel = partial(self.kernels.get, "columns", dtype=matrix.dtype, lanes=lanes)
        sums = self.xp.empty((strips, matrix.shape[1]), np.float32)
        kernel("sum_strips")(threads, matrix, sums, *matrix.shape)
        totals = self.xp.empty(matrix.shape[1], np.float32)
        kernel("finish_sums")(len(totals) * WARP, sums, totals, strips)
        return totals

    # ---- The precision boundary

    def to_images(self, maps: Array) -> Array:
        return super().to_images(maps).astype(np.float32, order="C")

    def to_images_backward(self, dimages: Array) -> Array:
        return self.to_maps(self.loss_scale.apply(dimages) if self.loss_scale else dimages)

    def sum_gradients(self, grads: Sequence[Array]) -> Array:
        grad = super().sum_gradients(grads)
        if self.loss_scale:
            self.loss_scale.remove(grad)
        return grad

    def prepare(self, weights: dict[str, Array], convs: ConvInputs, training: bool) -> Any:
        transform = self.convolution.transform_filters
        return weights | {name: transform(weights[name], convs[name][0]) for name in convs}

    # ---- A step with no wait for the host

    def replayable(self, function: Callable[..., Result]) -> Callable[..., Result]:
        direct = super().replayable(function)
        return Replay(self.xp, function, direct, self.give_up_graphs) if self.graphs else direct

    def give_up_graphs(self, reason: str) -> None:
        self.graphs = False
        print(f"Going on without CUDA graphs, more slowly: {reason}", file=sys.stderr)

    def norm(self, vector: Array) -> Array:
        sums = self.xp.empty(min(BUSY, math.ceil(vector.size / 8)), np.float32)
        self.kernels.get("descend", "sum_squares")(sums.size, vector, sums, vector.size)
        return self.xp.sqrt(sums.sum())

    def elementwise(
        self, update: Callable[..., None], vectors: Sequence[Array], *args: Any
    ) -> None:
        if update is not descend:
            return super().elementwise(update, vectors, *args)
        norm, step, lr, decay, recipe = args
        changing = [self.xp.asarray(value, np.float32) for value in (norm, step, lr, 1 - decay)]
        fixed = 1 - BETA1, 1.0 - recipe.beta2, EPSILON, float(recipe.max_norm)
        self.kernels.get("descend", "descend")(vectors[0].size, *vectors, *changing, *fixed)
