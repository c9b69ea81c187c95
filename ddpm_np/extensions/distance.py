"""How far samples are from real images: a Frechet distance in the features of random filters."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..arrays import Array

MOST_IMAGES = 5000  # of each kind


def layer(x: Array, width: int, stride: int, seed: int) -> Array:
    """The magnitudes of fixed random 3x3 filters that ignore whatever is flat."""
    filters = np.random.RandomState(seed).randn(x.shape[3], 9, width)  # a stream that is frozen
    filters = (filters - filters.mean(axis=1, keepdims=True)).reshape(-1, width)
    filters = (filters / np.linalg.norm(filters, axis=0)).astype(np.float32)
    padded = np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), mode="edge")
    patches = sliding_window_view(padded, (3, 3), axis=(1, 2))[:, ::stride, ::stride]
    return np.abs(patches.reshape(-1, len(filters)) @ filters).reshape(*patches.shape[:3], width)


def features(pixels: Array) -> Array:
    """Each image's mean colour, and each layer's mean response at each halving of its size."""
    x = pixels.astype(np.float32) / 255
    found = [x.mean(axis=(1, 2)) ** 0.5]
    while True:
        top, left = (max(0, side // 2 - 16) for side in x.shape[1:3])
        h = x[:, top : top + 32, left : left + 32]  # a central window bounds the cost
        for depth, width in enumerate((16, 32, 32)):
            h = layer(h, width, stride=2 if depth else 1, seed=depth)
            found.append(np.sqrt(h).mean(axis=(1, 2)))  # the root makes faint grain count
        if min(x.shape[1:3]) < 14:
            return np.concatenate(found, axis=1)
        x = (x[:, :-1:2, :-1:2] + x[:, 1::2, :-1:2] + x[:, :-1:2, 1::2] + x[:, 1::2, 1::2]) / 4


def frechet(ours: Array, real: Array) -> float:
    """Per whitened feature. The covariances count for little, since chance moves them far more."""
    mean, spread = real.mean(axis=0), real.std(axis=0) + 1e-4
    ours, real = (ours - mean) / spread, (real - mean) / spread
    variances, axes = np.linalg.eigh(real.T @ real / len(real))
    # A floor keeps faint axes from dominating. With few images, most seem fainter than they are.
    floor = 0.001 + max(0, 2 * len(variances) / len(real) - 1) / 45
    ours = ours @ axes / np.sqrt(variances + floor)
    wanted, shift = variances.clip(0) / (variances + floor), ours.mean(axis=0)
    found = (ours - shift).T @ (ours - shift) / len(ours)
    shared = np.sqrt(np.linalg.eigvalsh(found * np.sqrt(np.outer(wanted, wanted))).clip(0)).sum()
    return float(shift @ shift + (wanted.sum() + found.trace() - 2 * shared) / 40) / len(wanted)


def distances(samples: Array, real: Array) -> dict[str, float]:
    """Of uint8 samples, and of as many real images, from the other real images.

    Fewer images score higher, so the second is what perfect samples would get.
    """
    rng, count = np.random.default_rng(0), min(len(samples), len(real) // 2, MOST_IMAGES)

    def described(images: Array, most: int) -> Array:
        chosen = rng.permutation(len(images))[:most]
        parts = [features(images[chosen[i : i + 32]]) for i in range(0, len(chosen), 32)]
        return np.concatenate(parts, dtype=float)

    ours, theirs, C = described(samples, count), described(real, count + MOST_IMAGES), real.shape[3]
    return {  # the mean colours are few, and would be lost among the other features
        name: 100 * frechet(x[:, C:], theirs[count:, C:])
        + 15 * frechet(x[:, :C], theirs[count:, :C])
        for name, x in (("sample_distance", ours), ("real_distance", theirs[:count]))
    }
