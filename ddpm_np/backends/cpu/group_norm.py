"""GroupNorm and SiLU on the CPU, as one scale and one shift for each image and channel.

That takes fewer passes than the reference does, and each block stays in the cache for all of them.
"""

import math
from functools import cache
from typing import Any

import numpy as np

from ...arrays import Array
from ...nn.operations import Dropout, Norm
from ..guest import ROW_BUFFER
from ..threads import blocks, each
from .products import avx512


def group_norm(
    x: Array, gamma: Array, beta: Array, norm: Norm, silu: bool, dropout: Dropout | None, save: bool
) -> tuple[Array, Any]:
    H, W, N, C = shape = x.shape
    x, group_size = x.reshape(-1, abreast(H * W, N * C) * N * C), C // norm.groups
    mean, squared, variance = moments(x, group_size, H * W)
    if np.count_nonzero(squared > 30 * variance):  # E[x^2] - mean^2 has lost digits
        x = x - mean
        mean, _, variance = moments(x, group_size, H * W)
    inv_std = (variance + norm.eps) ** -0.5
    scale = (inv_std.reshape(-1, C) * gamma).ravel()
    shift = (beta - (mean * scale).reshape(-1, C)).ravel()

    if silu:
        y, slope = scaled_silu(x, scale, shift, save)
    else:
        y, slope = x * scale + shift, None
    if dropout:
        mask = np.multiply(dropout.kept(shape), 1 / (1 - dropout.rate), dtype=x.dtype, order="C")
        mask = mask.reshape(x.shape)
        y *= mask
        slope = np.multiply(slope, mask, out=slope) if save else None
    return y.reshape(shape), (x, mean, inv_std, scale, slope, group_size)


def group_norm_backward(dy: Array, saved: Any) -> tuple[Array, Array, Array]:
    """The reference's formula with x_hat written out, which leaves dx = a dz + b x + c."""
    x, mean, inv_std, a, slope, group_size = saved
    dz, (H, W, _, C) = dy.reshape(x.shape), dy.shape
    dz = dz.copy() if slope is None else np.multiply(slope, dz, out=slope)
    dbeta, dgamma = sums = sums_and_products(dz, x)
    dgamma -= mean * dbeta
    dgamma *= inv_std
    via_mean, via_variance = group_means(sums * a, group_size, len(x), H * W)
    b = via_variance * -inv_std
    c = -via_mean - b * mean

    def finish(piece: slice) -> None:
        dx = dz[piece]
        dx *= a
        dx += x[piece] * b
        dx += c

    each(finish, blocks(*x.shape))
    dbeta, dgamma = sums.reshape(2, -1, C).sum(axis=1)
    return dz.reshape(dy.shape), dgamma, dbeta


@cache
def abreast(pixels: int, width: int) -> int:
    """How many pixels to put in one row, since NumPy is slow over short rows."""
    enough = math.ceil(ROW_BUFFER / width)
    return next((n for n in range(enough, pixels // 32) if pixels % n == 0), 1)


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


def group_means(sums: Array, group_size: int, rows: int, pixels: int) -> Array:
    """From pairs of column sums to the mean of each column's group, in the same shape."""
    if (count := pixels // rows) > 1:
        sums = (ones((count, count), sums.dtype) @ sums.reshape(2, count, -1)).reshape(2, -1)
    means = sums.reshape(-1, group_size) @ averaging(group_size, pixels, sums.dtype)
    return means.reshape(sums.shape)


def moments(x: Array, group_size: int, pixels: int) -> tuple[Array, Array, Array]:
    """For each column of x, its group's mean, that squared, and the variance."""
    mean, mean_square = group_means(sums_and_products(x, x), group_size, len(x), pixels)
    squared = mean * mean
    return mean, squared, mean_square - squared


def scaled_silu(x: Array, scale: Array, shift: Array, with_slope: bool) -> tuple[Array, Array]:
    """y = z sigmoid(z) for z = scale x + shift, and dy/dz = (1 + z - y) sigmoid(z)."""
    y = np.empty_like(x)
    slope = np.empty_like(x) if with_slope else y
    # NumPy's tanh takes half as long as its exp with AVX-512, and longer without.
    factor, silu = (0.5, silu_by_tanh) if avx512() else (-1, silu_by_exp)
    scale, shift = factor * scale, factor * shift

    def apply(piece: slice) -> None:
        scaled_z = np.multiply(x[piece], scale, out=slope[piece])
        scaled_z += shift
        silu(scaled_z, y[piece], with_slope)

    each(apply, blocks(*x.shape))
    return y, slope if with_slope else None


def silu_by_tanh(half_z: Array, y: Array, with_slope: bool) -> None:
    """The slope takes the place of the input, as it does below."""
    twice_sigmoid = np.tanh(half_z)
    twice_sigmoid += 1
    np.multiply(half_z, twice_sigmoid, out=y)
    if with_slope:
        half_z -= 0.5 * y
        half_z += 0.5
        half_z *= twice_sigmoid


@np.errstate(over="ignore")  # exp(-z) may be infinite; z / inf = 0 is then right
def silu_by_exp(minus_z: Array, y: Array, with_slope: bool) -> None:
    divisor = np.exp(minus_z)
    np.subtract(-1, divisor, out=divisor)  # negating both sides of each fraction saves a pass
    np.divide(minus_z, divisor, out=y)
    if with_slope:
        minus_z += y
        minus_z -= 1
        minus_z /= divisor
