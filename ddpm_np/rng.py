"""Random numbers without state: each is a hash of where it is used.

What an image gets depends on the seed, the step and the image's index alone. So it is the same
whatever the batch size, the number of threads or the device, and a checkpoint need not store it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .arrays import Array

GOLDEN = 0x9E3779B97F4A7C15  # 2^64 / the golden ratio: spreads a counter over all 64 bits


def scramble(z: Array) -> Array:
    """The SplitMix64 hash (Steele, Lea and Flood 2014) of a uint64 array, in place."""
    z ^= z >> np.uint64(30)
    z *= np.uint64(0xBF58476D1CE4E5B9)
    z ^= z >> np.uint64(27)
    z *= np.uint64(0x94D049BB133111EB)
    z ^= z >> np.uint64(31)
    return z


def chance_threshold(probability: float) -> int:
    """Sixteen random bits fall below this with that probability."""
    return min(round(probability * 2**16), 2**16 - 1)


@dataclass(frozen=True)
class Random:
    """One independent source for each image. To draw twice, `fork` it."""

    keys: Array  # (N,) uint64

    @staticmethod
    def for_images(seed: int, indices: Sequence[int]) -> "Random":
        root = scramble(np.array([seed], np.uint64))
        counters = np.array(indices, np.uint64) * np.uint64(GOLDEN)
        return Random(scramble(root + counters))

    def fork(self, label: int) -> "Random":
        """Another source for the same images, independent of those with other labels."""
        return Random(scramble(self.keys ^ np.uint64((label + 1) * GOLDEN % 2**64)))

    def bits(self, count: int) -> Array:
        """(N, count) uint64."""
        counters = np.arange(1, count + 1, dtype=np.uint64, like=self.keys) * np.uint64(GOLDEN)
        return scramble(self.keys[:, None] + counters)

    def uniform(self, *shape: int) -> Array:
        """(N, *shape) float32, strictly between 0 and 1."""
        top_bits = (self.bits(math.prod(shape)) >> np.uint64(41)).astype(np.float32)
        return ((top_bits + 0.5) / 2**23).reshape(len(self.keys), *shape)

    def normal(self, *shape: int) -> Array:
        """(N, *shape) float32, standard normal by the Box-Muller transform."""
        u = self.uniform(2, *shape)
        return np.sqrt(-2 * np.log(u[:, 0])) * np.cos(2 * math.pi * u[:, 1])

    def chance(self, probability: float, *shape: int) -> Array:
        """(N, *shape) bool. Sixteen bits decide each, so one hash serves four."""
        count = math.prod(shape)
        draws = self.bits(-(-count // 4)).view(np.uint16)[:, :count]
        return (draws < chance_threshold(probability)).reshape(len(self.keys), *shape)
