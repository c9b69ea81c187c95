"""Resampling (RePaint: Lugmayr et al. 2022, arXiv 2201.09865), which helps a fill fit its frame."""

from collections.abc import Iterator, Sequence

from ..arrays import Array
from ..forward import q_sample
from ..sampling import Denoiser, Noise, Sampler

STRETCHES = 25  # of the route; the paper's 250 steps go back 10 at a time


def resampled(sampler: Sampler, passes: int) -> Sampler:
    """[RePaint Alg. 1 and Sec. 4.2]: walk each stretch, noise the result back, and walk again."""

    def sample(
        denoise: Denoiser, x: Array, abar: Sequence[float], times: Sequence[int], noise: Noise
    ) -> Iterator[Array]:
        jump = max(1, len(times) // STRETCHES)
        for start in range(0, len(times) - 1, jump):
            stretch = times[start : start + jump + 1]
            for again in range(passes):
                unused = 2 * again * len(abar)  # noise is a function of t, and must not repeat
                if again:
                    alpha = abar[stretch[0]] / abar[stretch[-1]]
                    x = q_sample(x, noise(unused - stretch[0]), alpha)
                path = sampler(denoise, x, abar, stretch, lambda t, at=unused: noise(at + t))
                for x in path:
                    yield x

    return sample
