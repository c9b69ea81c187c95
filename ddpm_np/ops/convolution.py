"""Winograd convolution on the CPU, and its backward pass. winograd.py has the maths."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from ..arrays import Array
from .products import PANEL, aligned, avx512, grid, multiply, times_panels
from .threads import BLOCK, ONE_THREAD, Threads, blocks
from .tiles import from_tiles, to_tiles
from .winograd import Tiling


class Filters(NamedTuple):
    """A convolution's weights in the Winograd domain."""

    U: Array  # (products, C in, C out), or a `grid` of its panels
    tiling: Tiling
    training: bool


def transform_filters(weight: Array, tiling: Tiling, training: bool) -> Filters:
    taps, (c_in, c_out) = weight.reshape(9, -1), weight.shape[2:]
    if c_out % PANEL or not avx512():
        return Filters((tiling.GG @ taps).reshape(-1, c_in, c_out), tiling, training)
    U = aligned((len(tiling.GG), c_in * c_out), weight.dtype)
    if training:  # the backward pass needs whole rows, so the panels are only views
        U = grid(multiply(tiling.GG, taps, U).reshape(-1, c_in, c_out), c_in, PANEL)
    else:
        panels = grid(taps.reshape(9, c_in, c_out), c_in, PANEL)
        U = multiply(tiling.GG, panels.reshape(9, -1), U).reshape(-1, *panels.shape[1:])
    return Filters(U, tiling, training)


def conv(
    threads: Threads, x: Array, filters: Filters, bias: Array, residual: Array | None
) -> tuple[Array, Array]:
    """Returns y, and for the backward pass the tiles of x."""
    (U, (down, across, _), training), (H, W, N, _) = filters, x.shape
    scale, rows_of_tiles = down.m // down.step, math.ceil(H / down.step)
    y = np.empty((rows_of_tiles * down.m, scale * W, N, bias.shape[-1]), x.dtype)

    def convolve(threads: Threads, band: slice) -> Array:
        V = to_tiles(threads, x, (down.BT, down.step), (across.BT, across.step), band)
        M = threads.matmul(V, U) if U.ndim == 3 else times_panels(V, U, threads.matmul)
        lines = slice(band.start * down.m, band.stop * down.m)
        from_tiles(threads, M, (down.AT, down.m), (across.AT, across.m), y[lines])
        done = y[: scale * H][lines]
        add_bias(done, bias)
        if residual is not None:
            done += residual[lines]
        return V

    if training or U.size > 2 * BLOCK or x.size < 4 * BLOCK:
        return y[: scale * H], convolve(threads, slice(0, rows_of_tiles))
    # Few filters and a large map: a band of it stays in the cache from start to finish.
    threads.each(partial(convolve, ONE_THREAD), blocks(rows_of_tiles, x[: down.step].size // 2))
    return y[: scale * H], None


def conv_backward(threads: Threads, dy: Array, V: Array, filters: Filters) -> tuple[Array, Array]:
    """The forward pass is four linear maps, so this is their transposes in reverse."""
    (U, (down, across, GG), _), (H, W, N, c_out), c_in = filters, dy.shape, V.shape[2]
    U = U if U.ndim == 3 else U.swapaxes(2, 3).reshape(-1, c_in, c_out)
    scale, rows_of_tiles = down.m // down.step, math.ceil(H / down.m)
    dM = to_tiles(threads, dy, (down.AT.T, down.m), (across.AT.T, across.m))
    dU = threads.matmul(V.swapaxes(1, 2), dM)
    dweight = threads.matmul(GG.T, dU.reshape(len(U), -1)).reshape(3, 3, c_in, c_out)
    dV = threads.matmul(dM, U.swapaxes(1, 2), out=V)
    dx = np.empty((rows_of_tiles * down.step, W // scale, N, c_in), dy.dtype)
    from_tiles(threads, dV, (down.BT.T, down.step), (across.BT.T, across.step), dx)
    return dx[: H // scale], dweight


def add_bias(y: Array, bias: Array) -> None:
    """A whole line of the map at a time: NumPy adds long rows faster than short ones."""
    if y.ndim == 4 and y[0, 0].size < 512:
        line = np.empty(y.shape[1:], y.dtype)
        line[...] = bias
        bias = line
    y += bias
