"""DDIM (Song, Meng and Ermon 2021): the same model, sampled with less noise or with none."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from ..arrays import Array
from ..forward import eps_from_x_0, q_sample, x_0_from_eps
from ..sampling import Clip, Denoiser, Noise, clip_to_pixels, reverse_variance

ROUNDS = 2  # network calls for each step of an inversion


def ddim(
    eps_theta: Denoiser,
    x: Array,
    abar: Sequence[float],
    times: Sequence[int],
    noise: Noise,
    clip: Clip = clip_to_pixels,
    eta: float = 0.0,
) -> Iterator[Array]:
    """[DDIM Eq. 12 and 16]: noise x_0 again, mostly with the very noise that was just removed.

    eta = 0 is deterministic, and eta = 1 is ancestral sampling with the small variance.
    """
    for t, s in pairwise(times):
        x_0 = clip(x_0_from_eps(x, eps_theta(x, t), abar[t]))
        eps = eps_from_x_0(x, x_0, abar[t])  # not the network's eps: x_0 has been clipped since
        variance = eta**2 * reverse_variance(abar[t], abar[s])
        x = abar[s] ** 0.5 * x_0 + max(1 - abar[s] - variance, 0) ** 0.5 * eps
        if variance:
            x = x + variance**0.5 * noise(t)
        yield x


def invert(eps_theta: Denoiser, x: Array, abar: Array, times: Sequence[int], clip: Clip) -> Array:
    """[DDIM Sec. 5.4]: the x_T from which `ddim`, over the same `times`, comes down to x = x_0.

    DDIM's step keeps the eps that it sees in x_t, which is the very x_t that is sought. So guess
    the last step's eps, see what the network makes of the x_t that gives, and repeat.
    """
    eps = 0 * x
    for s, t in pairwise(times[::-1]):
        for _ in range(ROUNDS):
            x_t = q_sample(x_0_from_eps(x, eps, abar[s]), eps, abar[t])
            x_0 = clip(x_0_from_eps(x_t, eps_theta(x_t, t), abar[t]))
            eps = eps_from_x_0(x_t, x_0, abar[t])
        x = q_sample(x_0_from_eps(x, eps, abar[s]), eps, abar[t])
    return x


def quadratic_times(T: int, steps: int) -> list[int]:
    """Times that crowd towards 0, where the detail is made, yet stay distinct. [DDIM App. D.2]"""
    return [max(k, round(T * (k / steps) ** 2)) for k in range(steps, -1, -1)]
