"""The fast CPU backend: Winograd convolution, GroupNorm in few passes, and a thread per shard."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from ..arrays import Array
from .allocator import keep_freed_memory
from .folding import Folded, fold
from .reference import ConvInputs, Dropout, Geometry, Item, Norm, Ops, Result, by_head, rows
from .threads import Threads
from .tiles import from_tiles, to_tiles
from .winograd import Tiling, cheapest_tiling

BLOCK = 2**16  # values that stay in the cache while several passes go over them


class Filters(NamedTuple):
    """A convolution's weights in the Winograd domain."""

    U: Array  # (products, C in, C out)
    tiling: Tiling


def transform_filters(weight: Array, tiling: Tiling) -> Filters:
    return Filters((tiling.GG @ weight.reshape(9, -1)).reshape(-1, *weight.shape[2:]), tiling)


@cache
def blocks(count: int, width: int = 1) -> list[slice]:
    """Cut `count` rows of `width` values into even pieces of about BLOCK values."""
    size = math.ceil(count / max(1, round(count * width / BLOCK)))
    return [slice(start, start + size) for start in range(0, count, size)]


def add_bias(y: Array, bias: Array) -> None:
    """A whole line of the map at a time: NumPy adds long rows faster than short ones."""
    if y.ndim == 4 and y[0, 0].size < 512:
        line = np.empty(y.shape[1:], y.dtype)
        line[...] = bias
        bias = line
    y += bias


def sums_and_products(a: Array, b: Array) -> Array:
    """The column sums of a, and of a * b."""
    sums = np.empty((2, a.shape[1]), a.dtype)
    np.matmul(ones(len(a), a.dtype), a, out=sums[0])
    np.einsum("ij,ij->j", a, b, out=sums[1])
    return sums


ones = cache(np.ones)


@cache
def averaging(size: int, pixels: int, dtype: Any) -> Array:
    return np.full((size, size), 1 / (size * pixels), dtype)


def group_means(sums: Array, group_size: int, pixels: int) -> Array:
    """From each channel's sum over the pixels to the mean of its group, in the same shape."""
    means = sums.reshape(-1, group_size) @ averaging(group_size, pixels, sums.dtype)
    return means.reshape(sums.shape)


def moments(x: Array, group_size: int) -> tuple[Array, Array, Array]:
    """Of x (pixels, N C): for each column its group's mean, that squared, and the variance."""
    mean, mean_square = group_means(sums_and_products(x, x), group_size, len(x))
    squared = mean * mean
    return mean, squared, mean_square - squared


@np.errstate(over="ignore")  # exp(-z) may be infinite; z / inf = 0 is then right
def scaled_silu(
    x: Array, scale: Array, shift: Array, with_slope: bool, threads: Threads
) -> tuple[Array, Array]:
    """y = z / (1 + exp(-z)) for z = scale x + shift, and dy/dz = (1 + z - y) / (1 + exp(-z))."""
    y = np.empty_like(x)
    slope = np.empty_like(x) if with_slope else y
    scale = -scale  # negating both sides of each fraction saves a pass

    def apply(piece: slice) -> None:
        minus_z = np.multiply(x[piece], scale, out=slope[piece])
        minus_z -= shift
        divisor = np.exp(minus_z)
        np.subtract(-1, divisor, out=divisor)
        out = np.divide(minus_z, divisor, out=y[piece])
        if with_slope:
            minus_z += out
            minus_z -= 1
            minus_z /= divisor

    threads.each(apply, blocks(*x.shape))
    return y, slope if with_slope else None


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
            return transform_filters(weight, tiling) if tiling else weight

        return weights | dict(zip(convs, self.map(prepare_one, list(convs)), strict=True))

    def fold_attention(self, weights: dict[str, Any], layers: Sequence[Sequence[str]]) -> None:
        folded = self.map(lambda names: fold(*(weights[name] for name in names)), layers)
        for (qkv, _, out, _), (first, last) in zip(layers, folded, strict=True):
            weights[qkv], weights[out] = first, last

    def conv(
        self, x: Array, weight: Any, bias: Array, residual: Array | None, geometry: Geometry
    ) -> tuple[Array, Any]:
        if not isinstance(weight, Filters):
            return super().conv(x, weight, bias, residual, geometry)
        (U, (down, across, _)), (H, W, *_), matmul = weight, x.shape, self.threads.matmul
        size = (2 * H, 2 * W) if geometry.upsample else (H, W)
        V = to_tiles(x, (down.BT, down.step), (across.BT, across.step), matmul)
        y = from_tiles(matmul(V, U), (down.AT, down.m), (across.AT, across.m), *size, matmul)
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
        dM = to_tiles(dy, (down.AT.T, down.m), (across.AT.T, across.m), matmul)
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
        """With nothing to save, the scores can stay in the cache, a block at a time."""
        if save:
            return super().attention(qkv, heads)
        y = np.empty((*qkv.shape[:-1], qkv.shape[-1] // 3), qkv.dtype)
        (q, k, v), (out,) = by_head(qkv, 3, heads), by_head(y, 1, heads)
        N, _, tokens, d = q.shape
        q = q * d**-0.5
        longest_q, longest_k = (np.einsum("nhti,nhti->nht", a, a).max() ** 0.5 for a in (q, k))
        tame = longest_q * longest_k < 40  # no score is larger, so exp is safe as it is

        def attend(block: tuple[slice, slice, slice]) -> None:
            p = q[block] @ k[block[:2]].swapaxes(-1, -2)
            if not tame:
                p -= p.max(axis=-1, keepdims=True)
            np.exp(p, out=p)
            np.divide(p @ v[block[:2]], (p @ ones(tokens, p.dtype))[..., None], out=out[block])

        cuts = (
            blocks(N, heads * tokens**2),
            blocks(heads, tokens**2),
            blocks(tokens, min(tokens, 512)),
        )
        self.threads.each(attend, list(product(*cuts)))
        return y, None

    # ---- GroupNorm: one scale and one shift for each image and channel, applied in the cache

    def group_norm(
        self, x: Array, gamma: Array, beta: Array, norm: Norm, dropout: Dropout | None, save: bool
    ) -> tuple[Array, Any]:
        H, W, N, C = shape = x.shape
        x, group_size = x.reshape(H * W, N * C), C // norm.groups
        mean, squared, variance = moments(x, group_size)
        if np.count_nonzero(squared > 30 * variance):  # E[x^2] - mean^2 has lost digits
            x = x - mean
            mean, _, variance = moments(x, group_size)
        inv_std = (variance + norm.eps) ** -0.5
        scale = (inv_std.reshape(N, C) * gamma).ravel()
        shift = (beta - (mean * scale).reshape(N, C)).ravel()

        if norm.silu:
            y, slope = scaled_silu(x, scale, shift, save, self.threads)
        else:
            y, slope = x * scale + shift, None
        if dropout:
            mask = np.multiply(
                dropout.kept(shape), 1 / (1 - dropout.rate), dtype=x.dtype, order="C"
            )
            mask = mask.reshape(x.shape)
            y *= mask
            slope = mask if slope is None else np.multiply(slope, mask, out=slope)
        return y.reshape(shape), (x, mean, inv_std, scale, slope)

    def group_norm_backward(
        self, dy: Array, saved: Any, gamma: Array, norm: Norm, plus: Array | None = None
    ) -> tuple[Array, Array, Array]:
        """The reference's formula with x_hat written out, which leaves dx = a dz + b x + c."""
        x, mean, inv_std, a, slope = saved
        dz, C = dy.reshape(x.shape), len(gamma)
        dz = dz.copy() if slope is None else np.multiply(slope, dz, out=slope)
        dbeta, dgamma = sums = sums_and_products(dz, x)
        dgamma -= mean * dbeta
        dgamma *= inv_std
        via_mean, via_variance = group_means(sums * a, C // norm.groups, len(x))
        b = via_variance * -inv_std
        c = -via_mean - b * mean
        plus = None if plus is None else plus.reshape(x.shape)

        def finish(piece: slice) -> None:
            dx = dz[piece]
            dx *= a
            dx += x[piece] * b
            dx += c
            if plus is not None:
                dx += plus[piece]

        self.threads.each(finish, blocks(*x.shape))
        dbeta, dgamma = sums.reshape(2, -1, C).sum(axis=1)
        return dz.reshape(dy.shape), dgamma, dbeta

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
