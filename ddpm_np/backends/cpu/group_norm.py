"""GroupNorm and SiLU on the CPU, as one scale and one shift for each image and channel.

That takes fewer passes than the reference does, and each block stays in the cache for all of them.
"""

import math
from functools import cache
from typing import Any

import numpy as np

from ...arrays import Array
from ...nn.operations import Gradients, Norm, Ops
from ..guest import ROW_BUFFER
from ..threads import blocks, each
from .products import avx512

filled = cache(np.full)


class NormOps(Ops):
    training = True

    def norm_silu_dropout(
        self, x: Array, gamma: Array, beta: Array, norm: Norm, dropout: Any
    ) -> tuple[Array, Any]:
        H, W, N, C = shape = x.shape
        x, group = x.reshape(-1, abreast(H * W, N * C) * N * C), (H * W, C // norm.groups)
        mean, mean_square = group_means(sums_and_products(x, x), len(x), *group)
        if (mean * mean > 0.97 * mean_square).any():  # E[x^2] - mean^2 would lose its digits
            x = x - mean
            mean, mean_square = group_means(sums_and_products(x, x), len(x), *group)
        inv_std = 1 / np.sqrt(mean_square - mean * mean + norm.eps)
        scale = (inv_std.reshape(-1, C) * gamma).ravel()
        shift = (beta - (mean * scale).reshape(-1, C)).ravel()
        y, slope = scaled_silu(x, scale, shift, self.training)
        if dropout:
            kept, boost = dropout.kept(shape), 1 / (1 - dropout.rate)
            y *= (mask := np.multiply(kept, boost, dtype=x.dtype, order="C").reshape(x.shape))
            slope *= mask
        return y.reshape(shape), (x, mean, inv_std, scale, slope, group)

    def norm_silu_dropout_backward(self, dy: Array, saved: Any) -> Gradients:
        """The reference's formula with x_hat written out, which leaves dx = a dz + b x + c."""
        x, mean, inv_std, a, slope, group = saved
        dz = np.multiply(slope, dy.reshape(x.shape), out=slope)
        sums = sums_and_products(dz, x)
        sums[1] = (sums[1] - mean * sums[0]) * inv_std  # now of dz and of dz x_hat
        via_mean, via_variance = group_means(sums * a, len(x), *group)
        b = via_variance * -inv_std
        c = -via_mean - b * mean

        def finish(piece: slice) -> None:
            dx = dz[piece]
            dx *= a
            dx += x[piece] * b
            dx += c

        each(finish, blocks(*x.shape))
        dbeta, dgamma = sums.reshape(2, -1, dy.shape[3]).sum(axis=1)
        return dz.reshape(dy.shape), dgamma, dbeta


@cache
def abreast(pixels: int, width: int) -> int:
    """How many pixels to put in one row, since NumPy is slow over short rows."""
    enough = math.ceil(ROW_BUFFER / width)
    return next((n for n in range(enough, pixels // 32) if pixels % n == 0), 1)


def sums_and_products(a: Array, b: Array) -> Array:
    """The column sums of a, and of a * b."""
    return np.array([filled(len(a), 1, a.dtype) @ a, np.einsum("ij,ij->j", a, b)])


def group_means(sums: Array, rows: int, pixels: int, size: int) -> Array:
    """From pairs of sums over `rows` to the mean of each column's group, in the same shape."""
    if (count := pixels // rows) > 1:
        sums = filled((count, count), 1, sums.dtype) @ sums.reshape(2, count, -1)
    averaging = filled((size, size), 1 / (size * pixels), sums.dtype)
    return (sums.reshape(-1, size) @ averaging).reshape(2, -1)


def scaled_silu(x: Array, scale: Array, shift: Array, with_slope: bool) -> tuple[Array, Array]:
    """y = z sigmoid(z) for z = scale x + shift, and dy/dz = (1 + z - y) sigmoid(z)."""
    y = np.empty_like(x)
    slope = np.empty_like(x) if with_slope else y
    # NumPy's tanh takes half as long as its exp with AVX-512, and longer without. With u = k z,
    # sigmoid(z) / k is 1 + tanh(u) for k = 1/2, and 1 / (-1 - exp(u)) for k = -1.
    k, times = (0.5, np.multiply) if avx512() else (-1, np.divide)
    scale, shift = k * scale, k * shift

    @np.errstate(over="ignore")  # exp(u) may be infinite; u / inf = 0 is then right
    def apply(piece: slice) -> None:
        u = np.multiply(x[piece], scale, out=slope[piece])
        u += shift
        if k > 0:
            np.add(1, gate := np.tanh(u), out=gate)
        else:
            np.subtract(-1, gate := np.exp(u), out=gate)
        times(u, gate, out=y[piece])
        if with_slope:
            u -= k * y[piece]
            u += k
            times(u, gate, out=u)

    each(apply, blocks(*x.shape))
    return y, slope if with_slope else 0
