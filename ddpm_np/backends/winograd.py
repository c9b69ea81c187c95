"""The matrices of Winograd convolution (Lavin and Gray 2016), and the choice of a tile size.

F(m, 3) gets m outputs of a 3-tap filter w from m + 2 inputs d with m + 2 products, not 3 m:

    y = AT @ ((G @ w) * (BT @ d))

Applied along both axes, a 4x4 tile takes 36 products in place of 144. Summed over the input
channels, each of the 36 is one matrix product over all tiles, which is what BLAS does best.
"""

import math
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from ..arrays import Array

# Where the polynomials are evaluated, besides 0 and infinity. These keep rounding errors low.
POINTS = {
    2: (1, -1),
    4: (2 / 3, -2 / 3, 3 / 2, -3 / 2),
    6: (1, -1, 1 / 2, -1 / 2, 2, -2),
    7: (1, -4 / 5, 1 / 2, -2 / 5, 2, -5 / 4, -5 / 2),
    8: (4 / 5, -4 / 5, 5 / 4, -5 / 4, 5 / 12, -5 / 12, 12 / 5, -12 / 5),
}
# After upsampling, the product at -1 is always zero: 25 products for a 4x4 tile, not 36.
UPSAMPLING_POINTS = {2: POINTS[2], 4: (1, -1, 2, -2), 6: POINTS[6]}


class Transform(NamedTuple):
    """F(m, 3) along one axis: it reads `step` + 2 inputs, makes n products and gives m outputs."""

    AT: Array  # (m, n)
    BT: Array  # (n, step + 2)
    G: Array  # (n, 3)
    m: int
    step: int


class Tiling(NamedTuple):
    down: Transform
    across: Transform
    GG: Array  # (products, 9): G applied along both axes of a filter


def powers(points: tuple[float, ...], count: int) -> Array:
    """The matrix that evaluates a polynomial of `count` terms at 0, `points` and infinity."""
    return np.vstack([np.vander([0, *points], count, increasing=True), np.eye(count)[-1]])


@cache
def make_transform(m: int, upsample: bool, dtype: Any) -> Transform:
    points = (UPSAMPLING_POINTS if upsample else POINTS)[m]
    A, G, BT = powers(points, m), powers(points, 3), np.linalg.inv(powers(points, m + 2)).T
    if upsample:  # read the small map directly: input i of the tile is its pixel (i + 1) // 2
        BT = BT @ np.eye(m // 2 + 2)[(np.arange(m + 2) + 1) // 2]
        A, G, BT = (np.delete(matrix, 1 + points.index(-1), axis=0) for matrix in (A, G, BT))
    AT, BT = (np.ascontiguousarray(matrix, dtype) for matrix in (A.T, BT))
    return Transform(AT, BT, G, m, step=BT.shape[1] - 2)


@cache
def make_tiling(tile: tuple[int, int], upsample: bool, dtype: Any) -> Tiling:
    down, across = (make_transform(m, upsample, dtype) for m in tile)
    return Tiling(down, across, np.kron(down.G, across.G).astype(dtype))


def tiles(upsample: bool) -> list[tuple[int, int]]:
    """Rounding errors grow with a tile's area, and 8x8 would put the network's above 1e-4."""
    points = UPSAMPLING_POINTS if upsample else POINTS
    return [(h, w) for h, w in product(points, repeat=2) if max(h, w) < 8 or min(h, w) <= 4]


@cache
def cheapest_tiling(
    size: tuple[int, int, int], c_in: int, c_out: int, upsample: bool, training: bool, dtype: Any
) -> Tiling | None:
    """The quickest tiling for maps of (H, W, N) `size`, or None if a plain convolution is quicker.

    Large tiles multiply less, but overhang the map more and have more weights to read.
    Costs are in multiply-adds; moving one value through memory is worth about the constants below.
    """
    scale = 2 if upsample else 1
    H, W, N = scale * size[0], scale * size[1], size[2]
    activation, weight = 36, 24 if training else 12

    def cost(tile: tuple[int, int] | None) -> float:
        if tile is None:
            return 9 * c_in * (H * W * N * (c_out + activation) + weight * c_out)
        count = math.ceil(H / tile[0]) * math.ceil(W / tile[1]) * N
        n_down, n_across = (m + 2 - upsample for m in tile)
        moved = n_down * (n_across + tile[1]) / 2  # after each of a transform's two passes
        products = n_down * n_across * (count + weight) * c_in * c_out
        return products + count * moved * activation * (c_in + c_out)

    # Sides above 4 round more, so they must earn their place by an exact fit.
    down, across = ({m for m in POINTS if m <= 4 or side % m == 0} for side in (H, W))
    best = min([None, *(t for t in tiles(upsample) if t[0] in down and t[1] in across)], key=cost)
    return best and make_tiling(best, upsample, dtype)
