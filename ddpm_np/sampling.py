"""The reverse process, which turns noise into an image."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

from .arrays import Array
from .forward import q_posterior, x_0_from_eps

Denoiser = Callable[[Array, int], Array]  # (x_t, t) -> the noise that a model sees in x_t
Noise = Callable[[int], Array]  # t -> standard normal noise, shaped like x_t
Clip = Callable[[Array], Array]  # an estimate of x_0 -> a nearby x_0 that is possible
Sampler = Callable[..., Iterator[Array]]  # takes what `ancestral` takes


def clip_to_pixels(x_0: Array) -> Array:
    return x_0.clip(-1, 1)


def reverse_variance(abar_t: Array, abar_s: Array, largeness: Array = 0.0) -> Array:
    """Of p(x_s | x_t): from the posterior's own, "small", at 0 to beta, "large", at 1. [Sec 3.2]"""
    small, large = q_posterior(0.0, 0.0, abar_t, abar_s)[1], 1 - abar_t / abar_s
    return small ** (1 - largeness) * large**largeness


def ancestral(
    eps_theta: Denoiser,
    x: Array,
    abar: Sequence[float],
    times: Sequence[int],
    noise: Noise,
    clip: Clip = clip_to_pixels,
    variance: Callable[[float, float], Array] = reverse_variance,
) -> Iterator[Array]:
    """[DDPM Alg. 2] from x = x_T, over decreasing times that end at 0. Yields x after each step."""
    for t, s in pairwise(times):
        eps = eps_theta(x, t)
        x_0 = clip(x_0_from_eps(x, eps, abar[t]))
        if s > 0:
            mean, _ = q_posterior(x_0, x, abar[t], abar[s])  # Eq. 11, if nothing was clipped
            x = mean + variance(abar[t], abar[s]) ** 0.5 * noise(t)
        else:  # the last step adds no noise, and its mean is the estimate itself
            x = x_0
        yield x
