"""Measuring the bound on a set of images, and how it splits into rate and distortion."""

from typing import Any, NamedTuple

import numpy as np

from ..arrays import Array, per_image
from ..forward import from_pixels, q_sample, x_0_from_eps
from ..loss import l_simple
from ..nn.layers import Pass
from ..rng import Random
from ..sampling import Clip
from .bound import prior_term, step_term
from .learned_variance import largeness_of

DRAWS = 4  # KL terms that an estimate takes from each image
TILT = 1.3  # a term is drawn with probability proportional to t^-TILT, roughly its size


class Terms(NamedTuple):
    """Each is (images, terms an image), except `prior`. The first term is L_0."""

    t: Array
    weight: Array  # how many of the T terms this one stands for
    bits: Array  # L_{t-1}, times its weight
    squared_error: Array  # of the estimate of x_0 from x_t
    prior: Array  # (images,)


def choose_times(count: int, T: int, exact: bool, seed: int) -> tuple[Array, Array]:
    """Which terms to compute for each of `count` images, and weights that leave no bias."""
    if exact:
        return np.tile(np.arange(1, T + 1), (count, 1)), np.ones((count, T))
    p = np.arange(2, T + 1) ** -TILT
    p /= p.sum()
    u = Random.for_images(seed, range(count)).fork(0).uniform(DRAWS)
    drawn = np.searchsorted(np.cumsum(p)[:-1], (np.arange(DRAWS) + u) / DRAWS)  # one a quartile
    ones = np.ones((count, 1), int)
    return np.hstack([ones, 2 + drawn]), np.hstack([ones, 1 / (DRAWS * p[drawn])])


def measure_terms(
    network: Any, abar: Array, clip: Clip, largeness: float | None, run: Pass, *rows: Array
) -> Array:
    """(N, 3): L_{t-1}, the estimate's squared error, and L_T. `largeness` is None if learned."""
    pixels, t, keys, labels = rows
    x_0 = from_pixels(pixels).astype(np.float64)
    abar_t = per_image(abar[t], x_0)
    x_t = q_sample(x_0, Random(keys).fork(1).normal(*x_0.shape[1:]), abar_t)
    output, C = network.forward(run, x_t, t, labels), x_t.shape[-1]
    guess = clip(x_0_from_eps(x_t, output[..., :C], abar_t))
    largeness = largeness_of(output[..., C:]) if largeness is None else largeness
    bits, _, _ = step_term(guess, largeness, x_0, x_t, t, abar)
    return np.stack([bits, l_simple(guess, x_0)[0], prior_term(x_0, abar[-1])], axis=1)


def summarise(terms: Terms) -> dict[str, Any]:
    """The bound in bits/dim and its three parts. One image gives no standard error."""
    totals = terms.prior + terms.bits.sum(axis=1)
    count = len(totals)
    return {
        "bits_per_dim": float(totals.mean()),
        "standard_error": float(totals.std(ddof=1) / count**0.5) if count > 1 else None,
        "prior": float(terms.prior.mean()),
        "rate": float(terms.bits[:, 1:].sum() / count),
        "distortion": float(terms.bits[:, 0].mean()),
    }


def rate_distortion(terms: Terms, T: int) -> list[tuple[float, float, float]]:
    """(t, bits/dim sent to reach x_t, RMS error of its x_0 in grey levels). [DDPM Fig. 5]"""
    count = len(terms.t)
    edges = np.unique(np.geomspace(1, T + 1, 25).round())
    stretch = np.digitize(terms.t, edges)
    curve = []
    for here in (stretch == index for index in np.unique(stretch)[::-1]):
        t = np.average(terms.t[here], weights=terms.weight[here])
        rate = terms.prior.mean() + terms.bits[terms.t > round(t)].sum() / count
        error = np.average(terms.squared_error[here], weights=terms.weight[here])
        curve.append((float(t), float(rate), float(127.5 * error**0.5)))
    return curve
