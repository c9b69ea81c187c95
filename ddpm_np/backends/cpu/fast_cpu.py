"""The fast operations: Winograd convolution, GroupNorm in few passes, and products in pieces."""

import threading
from itertools import product
from typing import Any

import numpy as np

from ...arrays import Array
from ...nn.operations import Dropout, Geometry, Norm, Ops, by_head, rows
from ..backend import Weights
from ..threads import blocks, each
from ..winograd import cheapest_tiling
from .convolution import add_bias, conv, conv_backward, transform_filters
from .folding import Folded
from .group_norm import group_norm, group_norm_backward
from .products import matmul


class CpuOps(Ops):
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

    def conv_backward(
        self, dy: Array, saved: Any, weight: Array, geometry: Geometry
    ) -> tuple[Array, Array, Array]:
        if not isinstance(saved, tuple):
            return super().conv_backward(dy, saved, weight, geometry)
        return *conv_backward(dy, *saved), self.pixel_sums(dy)

    def dense(self, x: Array, weight: Any, bias: Array) -> Array:
        if isinstance(weight, Folded):
            return weight.apply(self.dense, x)
        y = matmul(rows(x), weight).reshape(*x.shape[:-1], -1)
        add_bias(y, bias)
        return y

    def dense_backward(self, dy: Array, x: Array, weight: Array) -> tuple[Array, Array, Array]:
        dy = rows(dy)
        return matmul(dy, weight.T).reshape(x.shape), matmul(rows(x).T, dy), self.column_sums(dy)

    def attention(self, qkv: Array, heads: int) -> tuple[Array, Any]:
        if self.training:
            return super().attention(qkv, heads)
        return attention_in_blocks(qkv, heads), None

    def group_norm(self, x: Array, gamma: Array, beta: Array, norm: Norm) -> tuple[Array, Any]:
        return group_norm(x, gamma, beta, norm, False, None, self.training)

    def group_norm_backward(self, dz: Array, saved: Any) -> tuple[Array, Array, Array]:
        return group_norm_backward(dz, saved)

    def norm_silu_dropout(
        self, x: Array, gamma: Array, beta: Array, norm: Norm, dropout: Dropout | None
    ) -> tuple[Array, Any]:
        return group_norm(x, gamma, beta, norm, True, dropout, self.training)

    def norm_silu_dropout_backward(self, dy: Array, saved: Any) -> tuple[Array, Array, Array]:
        return group_norm_backward(dy, saved)


def attention_in_blocks(qkv: Array, heads: int) -> Array:
    """The scores stay in the cache, and the output is normalised in place of them."""
    y = np.empty((*qkv.shape[:-1], qkv.shape[-1] // 3), qkv.dtype)
    (q, k, v), (out,) = by_head(qkv, 3, heads), by_head(y, 1, heads)
    N, _, tokens, d = q.shape
    q, ones = q * d**-0.5, np.ones(tokens, q.dtype)
    longest_q, longest_k = (np.einsum("nhti,nhti->nht", a, a).max() ** 0.5 for a in (q, k))
    tame = longest_q * longest_k < 40  # no score is larger, so exp is safe as it is

    def attend(block: tuple[slice, slice, slice]) -> None:
        p = q[block] @ k[block[:2]].swapaxes(-1, -2)
        if not tame:
            p -= p.max(axis=-1, keepdims=True)
        np.exp(p, out=p)
        np.divide(p @ v[block[:2]], (p @ ones)[..., None], out=out[block])

    cuts = blocks(N, heads * tokens**2), blocks(heads, tokens**2), blocks(tokens, min(tokens, 512))
    each(attend, list(product(*cuts)))
    return y
