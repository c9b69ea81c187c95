"""The fast CPU backend: Winograd convolution, GroupNorm in few passes, and a thread per shard."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..arrays import Array
from .allocator import keep_freed_memory
from .attention import Folded, attention_in_blocks, fold
from .group_norm import group_norm, group_norm_backward
from .products import PANEL, aligned, avx512, grid, multiply, times_panels
from .reference import ConvInputs, Dropout, Geometry, Item, Norm, Ops, Result, rows
from .threads import Threads, blocks
from .tiles import from_tiles, to_tiles
from .winograd import Tiling, cheapest_tiling


class Filters(NamedTuple):
    """A convolution's weights in the Winograd domain."""

    U: Array  # (products, C in, C out), or a `grid` of its panels
    tiling: Tiling


def transform_filters(weight: Array, tiling: Tiling, training: bool) -> Filters:
    """A panel is read fastest if it is contiguous, but the backward pass needs whole rows."""
    c_in, c_out = weight.shape[2:]
    if c_out % PANEL or not avx512():
        return Filters((tiling.GG @ weight.reshape(9, -1)).reshape(-1, c_in, c_out), tiling)
    taps = weight.reshape(9, c_in, c_out)
    taps = taps if training else grid(taps, c_in, PANEL)
    U = aligned((len(tiling.GG), *taps.shape[1:]), weight.dtype)
    multiply(tiling.GG, taps.reshape(9, -1), U.reshape(len(U), -1))
    return Filters(grid(U, c_in, PANEL) if training else U, tiling)


def add_bias(y: Array, bias: Array) -> None:
    """A whole line of the map at a time: NumPy adds long rows faster than short ones."""
    if y.ndim == 4 and y[0, 0].size < 512:
        line = np.empty(y.shape[1:], y.dtype)
        line[...] = bias
        bias = line
    y += bias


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
        (U, (down, across, _)), (H, W, *_), matmul = weight, x.shape, self.threads.matmul
        size = (2 * H, 2 * W) if geometry.upsample else (H, W)
        V = to_tiles(x, (down.BT, down.step), (across.BT, across.step), self.threads)
        M = matmul(V, U) if U.ndim == 3 else times_panels(V, U, matmul)
        y = from_tiles(M, (down.AT, down.m), (across.AT, across.m), *size, matmul)
        add_bias(y, bias)
        if residual is not None:
            y += residual
        return y, (V, H, W)

    def conv_backward(
        self, dy: Array, saved: Any, weight: Any, geometry: Geometry
    ) -> tuple[Array, Array, Array]:
        """The forward pass is four linear maps, so this is their transposes in reverse."""
        if not isinstance(weight, Filters):
            return super().conv_backward(dy, saved, weight, geometry)
        (U, (down, across, GG)), (V, H, W), matmul = weight, saved, self.threads.matmul
        dM = to_tiles(dy, (down.AT.T, down.m), (across.AT.T, across.m), self.threads)
        U = U if U.ndim == 3 else U.swapaxes(2, 3).reshape(len(U), V.shape[2], -1)
        dU = matmul(V.swapaxes(1, 2), dM)
        dweight = matmul(GG.T, dU.reshape(len(U), -1)).reshape(3, 3, *U.shape[1:])
        dV = matmul(dM, U.swapaxes(1, 2), out=V)
        dx = from_tiles(dV, (down.BT.T, down.step), (across.BT.T, across.step), H, W, matmul)
        return dx, dweight, self.pixel_sums(dy)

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
        self.map(lambda part: update([v[part] for v in vectors], *args), blocks(len(vectors[0])))

    def norm(self, vector: Array) -> Array:
        parts = [vector[part] for part in blocks(len(vector))]
        return math.sqrt(sum(self.map(lambda part: float(part @ part), parts)))
