"""Winograd's transforms on the CPU: from a feature map to its tiles, and the transpose of that.

A map is (H, W, N, C), so a transform along H or W is a small matrix times long contiguous rows.
Nothing is gathered or padded, and one row of tiles stays in the cache between the two axes.
Tiles are (products, tile rows x tile columns x N, C), ready for one batched matrix product.
"""

import math

import numpy as np

from ..arrays import Array
from .products import MOST_WORK, multiply
from .threads import Threads, blocks

Axis = tuple[Array, int]  # the matrix along one axis, and how far apart its windows lie
EVERY_ROW = slice(None)


def to_tiles(
    threads: Threads, x: Array, along_H: Axis, along_W: Axis, band: slice = EVERY_ROW
) -> Array:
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

    threads.each(transform, blocks(len(down), step_H * W * depth // 2))
    return tiles.reshape(len(left) * len(right), -1, C)


def from_tiles(threads: Threads, tiles: Array, along_H: Axis, along_W: Axis, out: Array) -> None:
    """Lay left @ tile @ right.T onto a map of whole rows of tiles, adding where they overlap."""
    (left, step_H), (right, step_W) = along_H, along_W
    halo = (len(left) - step_H) // 2
    down, across = len(out) // step_H, math.ceil(out.shape[1] / step_W)
    tiles = tiles.reshape(left.shape[1], right.shape[1], down, across, -1).transpose(2, 0, 3, 1, 4)
    lines = out.reshape(down, step_H, -1)

    # Only the first product reaches the pixel before a tile, and only the last the pixel after it,
    # each with weight 1. So the overlap is two additions, and a matrix keeps its inner rows.
    strips = threads.matmul(right[halo : halo + step_W], tiles)  # (down, n, across, step, depth)
    if halo and across > 1:
        strips[:, :, :-1, -1] += tiles[:, :, 1:, 0]
        strips[:, :, 1:, 0] += tiles[:, :, :-1, -1]
    strips = strips.reshape(down, left.shape[1], -1)[..., : lines.shape[2]]
    threads.matmul(left[halo : halo + step_H], strips, lines)
    if halo and down > 1:
        lines[:-1, -1] += strips[1:, 0]
        lines[1:, 0] += strips[:-1, -1]
