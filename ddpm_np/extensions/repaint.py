"""Resampling (RePaint: Lugmayr et al. 2022, arXiv 2201.09865), which helps a fill fit its frame."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from ..arrays import Array
from ..forward import q_sample
from ..sampling import Denoiser, Noise, Sampler

STRETCHES = 25  # of the route; the paper's 250 steps go back 10 at a time


def passes_for(calls: int) -> int:
    """For the same number of calls, more passes give a better join, and fewer give more detail."""
    return min(math.ceil(math.sqrt(calls) / 2), 10)


def resampled(sampler: Sampler, passes: int, steps: int) -> Sampler:
    """[RePaint Alg. 1 and Sec. 4.2]: walk each stretch, noise the result back, and walk again.

    That is for the first `steps` steps of the route. Any others are walked once.
    """

    def sample(
        model: Denoiser, x: Array, abar: Array, times: Sequence[int], noise: Noise, **options: Any
    ) -> Iterator[Array]:
        jump = max(1, steps // STRETCHES)
        for start in range(0, steps, jump):
            stretch = times[start : min(start + jump, steps) + 1]
            for again in range(passes):
                unused = 2 * again * len(abar)  # noise is a function of t, and must not repeat
                if again:
                    alpha = abar[stretch[0]] / abar[stretch[-1]]
                    x = q_sample(x, noise(unused - stretch[0]), alpha)
                path = sampler(model, x, abar, stretch, lambda t, n=unused: noise(n + t), **options)
                for x in path:
                    yield x
        yield from sampler(model, x, abar, times[steps:], noise, **options)

    return sample
