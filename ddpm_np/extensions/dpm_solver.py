"""DPM-Solver++(2M) (Lu et al. 2022, arXiv 2211.01095): DDIM with a second-order correction."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from ..arrays import Array
from ..forward import eps_from_x_0, q_sample, x_0_from_eps
from ..sampling import Clip, Denoiser, Noise, clip_to_pixels

# The linear schedule starts at -10.1. A cosine one starts at -20, where nothing is decided yet.
LOWEST_LOG_SNR = -10.2


def log_snr(abar_t: float) -> float:
    return math.log(abar_t / (1 - abar_t))


def dpm_solver(
    eps_theta: Denoiser,
    x: Array,
    abar: Sequence[float],
    times: Sequence[int],
    noise: Noise,
    clip: Clip = clip_to_pixels,
    order: int = 2,
) -> Iterator[Array]:
    """[DPM-Solver++ Alg. 2]. DDIM holds x_0 fixed over a step; this takes it at the step's middle,
    on the line through the last two estimates, with log-SNR as the clock.
    """
    last = None
    for t, s in pairwise(times):
        x_0 = middle = clip(x_0_from_eps(x, eps_theta(x, t), abar[t]))
        if order == 2 and s > 0:  # the step to 0 is infinitely long, so it has no middle
            h = log_snr(abar[s]) - log_snr(abar[t])
            if last:
                last_x_0, last_h = last
                middle = x_0 + (x_0 - last_x_0) * (h / 2 / last_h)
            last = x_0, h
        x = q_sample(middle, eps_from_x_0(x, middle, abar[t]), abar[s])
        yield x


def log_snr_times(abar: Sequence[float], steps: int) -> list[int]:
    """Times from T to 0 that are evenly spaced in log-SNR, as far as distinct ones can be."""
    T, clock = len(abar) - 1, [log_snr(abar_t) for abar_t in abar[:0:-1]]
    marks = np.linspace(max(clock[0], LOWEST_LOG_SNR), clock[-1], steps + 1)
    wanted = np.interp(marks[1:-1], clock, range(T, 0, -1))
    times = [T]
    for left, t in zip(range(steps - 1, 0, -1), wanted, strict=True):
        times.append(min(max(round(t), left), times[-1] - 1))
    return [*times, 0]
