"""SDEdit (Meng et al. 2022, arXiv 2108.01073): noise an image part of the way, then denoise it.

Little noise keeps all but the detail, and much keeps only the layout and colours. A blend of two
images, treated so, is the paper's interpolation. [DDPM Sec. 4.4]
"""

from collections.abc import Sequence

from ..arrays import Array, per_image
from ..forward import q_sample

SIGNAL = 0.65  # the abar at which an image keeps its layout and colours but not its detail


def blending_time(abar: Sequence[float]) -> int:
    return min(range(1, len(abar)), key=lambda t: abs(abar[t] - SIGNAL))


def noised_blend(a: Array, b: Array, shares: Array, eps: Array, abar_t: float) -> Array:
    """x_t for each share of b. Both get the same eps: two different ones would partly cancel."""
    shares = per_image(shares, eps)
    return q_sample((1 - shares) * a + shares * b, eps, abar_t)
