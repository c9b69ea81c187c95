"""The reverse process, which turns noise into an image."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from .arrays import Array
from .forward import q_posterior


class Estimate(NamedTuple):
    """What a model makes of x_t."""

    x_0: Array
    largeness: Array  # of the reverse step's variance: 0 is "small", 1 is "large"


Denoiser = Callable[[Array, int], Estimate]  # (x_t, t) -> estimate
Noise = Callable[[int], Array]  # t -> standard normal noise, shaped like x_t
Sampler = Callable[..., Iterator[Array]]  # takes what `ancestral` takes


def p_step(estimate: Estimate, x_t: Array, abar_t: Array, abar_s: Array) -> tuple[Array, Array]:
    """Mean and variance of p(x_s | x_t): the posterior, with the model's x_0 for the real one.

    The variance is the posterior's own ("small") or beta ("large"). [DDPM Sec. 3.2]
    """
    mean, small = q_posterior(estimate.x_0, x_t, abar_t, abar_s)
    large = 1 - abar_t / abar_s
    return mean, small ** (1 - estimate.largeness) * large**estimate.largeness


def ancestral(
    denoise: Denoiser, x: Array, abar: Sequence[float], times: Sequence[int], noise: Noise
) -> Iterator[Array]:
    """[DDPM Alg. 2] over decreasing times that end at 0. Yields x after each step."""
    for t, s in pairwise(times):
        estimate = denoise(x, t)
        if s > 0:
            mean, variance = p_step(estimate, x, abar[t], abar[s])
            x = mean + variance**0.5 * noise(t)
        else:  # the last step adds no noise, and its mean is the estimate itself
            x = estimate.x_0
        yield x
