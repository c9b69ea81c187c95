"""Offset noise (Guttenberg 2023) on the noisiest steps only, which keeps a short run from tinting.

Near t = T an image's mean colour is all noise, and the network must say so. But white noise has
almost no mean, so a short run never learns to, and the sampler then takes it for the image's.
"""

from typing import Any

from ..arrays import Array
from ..rng import Random
from ..training import DrawEps

FADE = 0.004  # by this abar the image's own mean colour shows through, so the offset must go


def offset_noise(xp: Any, strength: float) -> DrawEps:
    def draw_eps(random: Random, shape: tuple[int, ...], abar_t: Array) -> Array:
        spread = (strength * xp.exp(-abar_t / FADE)).astype("float32")
        return random.normal(*shape) + spread * random.fork(0).normal(1, 1, shape[-1])

    return draw_eps
