"""Learning the reverse step's variance (Nichol and Dhariwal 2021, arXiv 2102.09672).

The network has a second output for each pixel, which places that pixel's variance between the
small and the large one. [Improved DDPM Eq. 15]
"""

from ..arrays import Array
from ..sampling import Denoiser, reverse_variance


def largeness_of(v: Array) -> Array:
    """An output of -1 means small and 1 means large, as in the authors' code and in diffusers."""
    return (v + 1) / 2


class TwoOutputs:
    """Gives a sampler the first output as eps, and then the variance that the second stands for."""

    def __init__(self, both: Denoiser) -> None:
        self.both = both

    def eps_theta(self, x_t: Array, t: int) -> Array:
        output, C = self.both(x_t, t), x_t.shape[-1]
        self.x_t, self.t, self.v = x_t, t, output[..., C:]  # of the latest call
        return output[..., :C]

    def variance(self, abar_t: float, abar_s: float) -> Array:
        return reverse_variance(abar_t, abar_s, largeness_of(self.v.astype("float32")))
