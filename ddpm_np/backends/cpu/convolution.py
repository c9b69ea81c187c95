"""Winograd convolution on the CPU, and its backward pass. winograd.py has the maths.

A map is (H, W, N, C), so a transform along H or W is a small matrix times long contiguous rows.
Nothing is gathered or padded, and one row of tiles stays in the cache between the two axes.
Tiles are (products, tile rows x tile columns x N, C), ready for one batched matrix product.
"""

import math
import os
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...arrays import Array
from ..guest import keeper
from ..threads import BLOCK, blocks, each, here
from ..winograd import Tiling
from .products import MOST_WORK, PANEL, avx512, grid, matmul, multiply, times_panels

Axis = tuple[Array, int]  # the matrix along one axis, and how far apart its windows lie
EVERY_ROW = slice(None)


class Filters(NamedTuple):
    """A convolution's weights in the Winograd domain."""

    U: Array  # (products, C in, C out), or a `grid` of its panels
    tiling: Tiling
    training: bool


def transform_filters(weight: Array, tiling: Tiling, training: bool) -> Filters:
    taps, (c_in, c_out) = weight.reshape(9, *weight.shape[2:]), weight.shape[2:]
    paneled = avx512() and c_out % PANEL == 0
    if paneled and not training:  # the backward pass needs whole rows; there, panels are only views
        taps = grid(taps, c_in, PANEL)
    make = partial(np.empty, (len(tiling.GG), *taps.shape[1:]), weight.dtype)
    # Any thread may get here first, and glibc would keep room for U with each. So one makes all.
    U = keeper(os.getpid()).submit(make).result() if weight.size > BLOCK else make()
    cores = here.team.cores  # the other threads are about to wait for it
    matmul(tiling.GG, taps.reshape(9, -1), U.reshape(len(U), -1), cores)
    return Filters(grid(U, c_in, PANEL) if paneled and training else U, tiling, training)


def conv(x: Array, filters: Filters, bias: Array) -> tuple[Array, Any]:
    """Returns y, and for the backward pass the tiles of x and the filters."""
    (U, (down, across, _), training), (H, W, N, _) = filters, x.shape
    scale, rows_of_tiles = down.m // down.step, math.ceil(H / down.step)
    y = np.empty((rows_of_tiles * down.m, scale * W, N, bias.shape[-1]), x.dtype)

    def convolve(band: slice) -> Array:
        V = to_tiles(x, (down.BT, down.step), (across.BT, across.step), band)
        M = matmul(V, U) if U.ndim == 3 else times_panels(V, U)
        lines = slice(band.start * down.m, band.stop * down.m)
        from_tiles(M, (down.AT, down.m), (across.AT, across.m), y[lines])
        add_bias(y[lines], bias)
        return V

    if training or U.size > 2 * BLOCK or x.size < 4 * BLOCK:
        return y[: scale * H], (convolve(slice(0, rows_of_tiles)), filters)
    # Few filters and a large map: a band of it stays in the cache from start to finish.
    each(convolve, blocks(rows_of_tiles, x[: down.step].size // 2))
    return y[: scale * H], None


def conv_backward(dy: Array, V: Array, filters: Filters) -> tuple[Array, Array]:
    """The forward pass is four linear maps, so this is their transposes in reverse."""
    (U, (down, across, GG), _), (H, W, N, c_out), c_in = filters, dy.shape, V.shape[2]
    U = U if U.ndim == 3 else U.swapaxes(2, 3).reshape(-1, c_in, c_out)
    scale, rows_of_tiles = down.m // down.step, math.ceil(H / down.m)
    dM = to_tiles(dy, (down.AT.T, down.m), (across.AT.T, across.m))
    dU = matmul(V.swapaxes(1, 2), dM)
    dweight = matmul(GG.T, dU.reshape(len(U), -1)).reshape(3, 3, c_in, c_out)
    dV = matmul(dM, U.swapaxes(1, 2), out=V)
    dx = np.empty((rows_of_tiles * down.step, W // scale, N, c_in), dy.dtype)
    from_tiles(dV, (down.BT.T, down.step), (across.BT.T, across.step), dx)
    return dx[: H // scale], dweight


def to_tiles(x: Array, along_H: Axis, along_W: Axis, band: slice = EVERY_ROW) -> Array:
    """left @ d @ right.T for each window d in a `band` of rows of tiles. Outside x are zeros."""
    (H, W, N, C), (left, step_H), (right, step_W) = x.shape, along_H, along_W
    halo = (left.shape[1] - step_H) // 2
    down, across, depth = range(math.ceil(H / step_H))[band], math.ceil(W / step_W), N * C
    lines = x.reshape(H, W * depth)
    tiles = np.empty((len(left), len(right), len(down), across, depth), x.dtype)

    first_pass = multiply if left.size * W * depth > MOST_WORK else np.matmul  # quicker to call

    def transform(block: slice) -> None:
        rows = down[block]
        strips = np.empty((len(rows), len(left), across * step_W + 2 * halo, depth), x.dtype)
        strips[:, :, :halo] = strips[:, :, halo + W :] = 0
        inside = strips.reshape(len(rows), len(left), -1)[..., halo * depth : (halo + W) * depth]
        for i, out in zip(rows, inside, strict=True):
            top = i * step_H - halo
            first, end = max(top, 0), min(top + left.shape[1], H)
            first_pass(left[:, first - top : end - top], lines[first:end], out)

        strip, line, pixel, value = strips.strides
        shape = len(rows), len(left), across, right.shape[1], depth
        strides = strip, line, step_W * pixel, pixel, value
        overlapping = np.ndarray(shape, x.dtype, strips, 0, strides)
        np.matmul(right, overlapping, out=tiles[:, :, block].transpose(2, 0, 3, 1, 4))

    each(transform, blocks(len(down), step_H * W * depth // 2))
    return tiles.reshape(len(left) * len(right), -1, C)


def from_tiles(tiles: Array, along_H: Axis, along_W: Axis, out: Array) -> None:
    """Lay left @ tile @ right.T onto a map of whole rows of tiles, adding where they overlap."""
    (left, step_H), (right, step_W) = along_H, along_W
    halo = (len(left) - step_H) // 2
    down, across = len(out) // step_H, math.ceil(out.shape[1] / step_W)
    tiles = tiles.reshape(left.shape[1], right.shape[1], down, across, -1).transpose(2, 0, 3, 1, 4)
    lines = out.reshape(down, step_H, -1)

    # Only the first product reaches the pixel before a tile, and only the last the pixel after it,
    # each with weight 1. So the overlap is two additions, and a matrix keeps its inner rows.
    strips = matmul(right[halo : halo + step_W], tiles)  # (down, n, across, step, depth)
    if halo and across > 1:
        strips[:, :, :-1, -1] += tiles[:, :, 1:, 0]
        strips[:, :, 1:, 0] += tiles[:, :, :-1, -1]
    strips = strips.reshape(down, left.shape[1], -1)[..., : lines.shape[2]]
    matmul(left[halo : halo + step_H], strips, lines)
    if halo and down > 1:
        lines[:-1, -1] += strips[1:, 0]
        lines[1:, 0] += strips[:-1, -1]


def add_bias(y: Array, bias: Array) -> Array:
    """In place, and a whole line of the map at a time: NumPy is slow over short rows."""
    y += np.full(y.shape[1:], bias) if y.ndim == 4 and y[0, 0].size < 512 else bias
    return y
