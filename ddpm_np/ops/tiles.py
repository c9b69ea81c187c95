"""Winograd's transforms on the CPU: from a feature map to its tiles, and the transpose of that.

A map is (H, W, N, C), so a transform along H or W is a small matrix times long contiguous rows.
Nothing is gathered or padded, and one row of tiles stays in the cache between the two axes.
Tiles are (products, tile rows x tile columns x N, C), ready for one batched matrix product.
"""

import math
from collections.abc import Callable

import numpy as np

from ..arrays import Array
from .products import MOST_WORK, multiply
from .threads import Threads, blocks

Axis = tuple[Array, int]  # the matrix along one axis, and how far apart its windows lie


def to_tiles(x: Array, along_H: Axis, along_W: Axis, threads: Threads) -> Array:
    """left @ d @ right.T for each window d of x. Outside x there are zeros."""
    (H, W, N, C), (left, step_H), (right, step_W) = x.shape, along_H, along_W
    halo = (left.shape[1] - step_H) // 2
    down, across, depth = math.ceil(H / step_H), math.ceil(W / step_W), N * C
    lines = x.reshape(H, W * depth)
    tiles = np.empty((len(left), len(right), down, across, depth), x.dtype)

    first_pass = multiply if left.size * W * depth > MOST_WORK else np.matmul

    def transform(block: slice) -> None:
        rows = range(down)[block]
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

    threads.each(transform, blocks(down, step_H * W * depth // 2))
    return tiles.reshape(len(left) * len(right), -1, C)


def from_tiles(
    tiles: Array, along_H: Axis, along_W: Axis, H: int, W: int, matmul: Callable[..., Array]
) -> Array:
    """Lay left @ tile @ right.T onto an H x W map, adding where tiles overlap."""
    (left, step_H), (right, step_W) = along_H, along_W
    halo = (len(left) - step_H) // 2
    down, across, C = math.ceil(H / step_H), math.ceil(W / step_W), tiles.shape[-1]
    tiles = tiles.reshape(left.shape[1], right.shape[1], down, across, -1).transpose(2, 0, 3, 1, 4)
    depth = tiles.shape[-1]

    # Only the first product reaches the pixel before a tile, and only the last the pixel after it,
    # each with weight 1. So the overlap is two additions, and a matrix keeps its inner rows.
    strips = matmul(right[halo : halo + step_W], tiles)  # (down, n, across, step, depth)
    if halo and across > 1:
        strips[:, :, :-1, -1] += tiles[:, :, 1:, 0]
        strips[:, :, 1:, 0] += tiles[:, :, :-1, -1]
    strips = strips.reshape(down, left.shape[1], -1)[..., : W * depth]
    lines = matmul(left[halo : halo + step_H], strips)  # (down, step, W depth)
    if halo and down > 1:
        lines[:-1, -1] += strips[1:, 0]
        lines[1:, 0] += strips[:-1, -1]
    return lines.reshape(down * step_H, W, -1, C)[:H]
