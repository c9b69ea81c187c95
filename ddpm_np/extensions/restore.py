"""Inpainting and upscaling with any trained model (DDNM: Wang, Yu and Zhang 2022, 2212.00490).

The sampler's `clip` also makes each estimate of x_0 agree with what is known, and the model makes
up the rest. The last step returns its estimate, so the result agrees exactly. [DDNM Alg. 1]
"""

import numpy as np

from ..arrays import Array
from ..sampling import Clip


def keeping_pixels(known: Array, hole: Array) -> Clip:
    """`known` is (H, W, C), and counts wherever the bool `hole` (H, W, 1) is false."""
    return lambda x_0: np.where(hole, x_0, known)


def keeping_means(small: Array, size: tuple[int, int]) -> Clip:
    """Each pixel of `small` (h, w, C) is the mean of one block of the image.

    DDNM adds a block's error to its pixels, which can push them past black or white. Here they
    all go the same share of their way to black or to white, so that none is clipped later.
    """
    rows, columns = (np.asarray(covering(small.shape[i], size[i]), like=small) for i in (0, 1))
    row_means, column_means = (ones / ones.sum(axis=1, keepdims=True) for ones in (rows, columns))
    small = small.transpose(2, 0, 1)

    def correct(x_0: Array) -> Array:
        x_0 = x_0.clip(-1, 1).transpose(0, 3, 1, 2)  # (N, C, H, W)
        mean = row_means @ x_0 @ column_means.T
        end = np.copysign(1.00001, small - mean)  # a hair beyond, or a black block would give 0 / 0
        share = (small - mean) / (end - mean)
        x_0 = x_0 + (rows.T @ share @ columns) * (rows.T @ end @ columns - x_0)
        return x_0.transpose(0, 2, 3, 1)

    return correct


def covering(n: int, N: int) -> Array:
    """(n, N): 1 where a small pixel holds a large one's centre, as in Pillow's box filter."""
    owners = np.ceil((np.arange(N) + 0.5) * n / N) - 1
    return (owners == np.arange(n)[:, None]).astype(np.float32)
