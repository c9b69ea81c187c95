"""The fast operations on a GPU: cuBLAS for products, and fused kernels for the rest.

Feature maps are stored in float16, or float32 if asked. Parameters and their gradients, statistics,
attention scores, the time embedding and the first convolution are always float32.
"""

from functools import partial, partialmethod
from typing import Any

import numpy as np

from ...arrays import Array
from ...nn.operations import Gradients, Norm, by_head, rows
from ...rng import chance_threshold
from .launch import WARP, cut_strips
from .transforms import ConvolutionOps


class GpuOps(ConvolutionOps):
    def stored(self, x: Array) -> Array:
        """As the kernels want it, which inside the network it already is. Only maps are halved."""
        return x.astype(self.dtype if x.ndim == 4 else np.float32, order="C", copy=False)

    def dense(self, x: Array, weight: Array, bias: Array) -> Array:
        x = self.stored(x)
        y = self.blas.matmul(rows(x), weight.astype(x.dtype, copy=False))
        y += bias
        return y.reshape(*x.shape[:-1], -1)

    def dense_backward(self, dy: Array, x: Array, weight: Array) -> Gradients:
        x, dy = self.stored(x), rows(self.stored(dy))
        dx = self.blas.matmul(dy, weight.astype(x.dtype, copy=False).T).reshape(x.shape)
        return dx, self.blas.matmul(rows(x).T, dy, np.float32), self.column_sums(dy)

    def norm_silu_dropout(
        self, x: Array, gamma: Array, beta: Array, norm: Norm, dropout: Any, silu: int = 1
    ) -> tuple[Array, Any]:
        x, (H, W, N, C) = self.stored(x), x.shape
        lanes, strips, threads = cut_strips(H * W, N * C, C)
        parts: dict[str, Any] = {"SILU": silu, "DROPOUT": int(dropout is not None)}
        kernel: Any = partial(self.kernels.get, "group_norm", dtype=x.dtype, lanes=lanes, **parts)
        sizes = H * W, N, C, C // norm.groups
        sums, y = self.xp.empty((strips, N, 2, C), np.float32), self.xp.empty_like(x)
        mask: tuple[Any, ...] = None, 0, 0, 1.0
        if dropout:
            rate, random, label = dropout
            mask = random.keys, label, chance_threshold(rate), 1 / (1 - rate)

        kernel("norm_sums")(threads, x, sums, *sizes)
        layer = x, self.finish_sums(sums, sizes[3], H * W), gamma, beta, float(norm.eps), *mask
        kernel("norm_apply")(threads, *layer, *sizes, y)
        return y, (kernel, threads, strips, layer, sizes)

    def norm_silu_dropout_backward(self, dy: Array, saved: Any) -> Gradients:
        kernel, threads, strips, layer, sizes = saved
        dy, gamma, (pixels, N, C, size) = self.stored(dy), layer[2], sizes
        sums, dx = self.xp.empty((strips, N, 2, C), np.float32), self.xp.empty_like(dy)

        kernel("norm_backward_sums")(threads, *layer, *sizes, dy, sums)
        via = self.finish_sums(sums, size, pixels, gamma)
        kernel("norm_backward_apply")(threads, *layer, *sizes, dy, via, dx)
        totals = self.column_sums(sums.reshape(-1, 2 * C))
        return dx, totals[C:], totals[:C]

    group_norm: Any = partialmethod(norm_silu_dropout, dropout=None, silu=0)
    group_norm_backward: Any = norm_silu_dropout_backward

    def attention(self, qkv: Array, heads: int) -> tuple[Array, Any]:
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

    def column_sums(self, matrix: Array) -> Array:
        lanes, strips, threads = cut_strips(*matrix.shape)
        sums = self.xp.empty((strips, matrix.shape[1]), np.float32)
        kernel = self.kernels.get("columns", "sum_strips", matrix.dtype, lanes)
        kernel(threads, matrix, sums, *matrix.shape)
        return self.finish_sums(sums)

    def finish_sums(self, sums: Array, size: int = 1, count: int = 1, gamma: Array = None) -> Array:
        """The total over the strips, divided by `count`, and averaged over each `size` columns."""
        totals = self.xp.empty(sums.size // len(sums) // size, np.float32)
        how = len(sums), size, 1 / (count * size), gamma, sums.shape[-1]
        self.kernels.get("columns", "finish_sums", lanes=4)(len(totals) * WARP, sums, totals, *how)
        return totals
