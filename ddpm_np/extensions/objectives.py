"""Losses other than L_simple. [DDPM Sec. 4.2; Improved DDPM Sec. 3.1]

Each returns every image's loss and its gradient by eps_theta, as `l_simple` does.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..arrays import Array, per_image
from ..forward import x_0_from_eps
from ..loss import l_simple
from ..training import Batch
from .bound import step_term
from .learned_variance import largeness_of

BOUND_WEIGHT = 0.001


class Tables(NamedTuple):
    """What a loss may need to know of the diffusion."""

    abar: Array
    weights: Array  # by t, which the loss will be multiplied by
    largeness: float  # of a fixed variance


def vlb(tables: Tables, eps_theta: Array, eps: Array, x_t: Array, batch: Batch) -> Array:
    """The bound. t is uniform, so T times its one term estimates the sum of all T without bias."""
    abar_t, T = per_image(tables.abar[batch.t], x_t), len(tables.abar) - 1
    guess = x_0_from_eps(x_t, eps_theta, abar_t)
    term, dguess, _ = step_term(guess, tables.largeness, batch.x_0, x_t, batch.t, tables.abar)
    return T * term, T * x_0_from_eps(0.0, dguess, abar_t)  # that map is linear in eps_theta


def hybrid(tables: Tables, output: Array, eps: Array, x_t: Array, batch: Batch) -> Array:
    """[Improved DDPM Eq. 16]: L_simple teaches the mean, and the bound only the variance."""
    (eps_theta, v), t = np.split(output.astype(np.float64), 2, axis=-1), batch.t
    loss, deps_theta = l_simple(eps_theta, eps)
    # The variance must suit the clipped x_0 that the sampler will use.
    guess = x_0_from_eps(x_t, eps_theta, per_image(tables.abar[t], x_t)).clip(-1, 1)
    term, _, dlargeness = step_term(guess, largeness_of(v), batch.x_0, x_t, t, tables.abar)
    share = BOUND_WEIGHT * (len(tables.abar) - 1) / tables.weights[t]  # one term stands for all T
    dv = per_image(share, v) * dlargeness / 2
    return loss + share * term, np.concatenate([deps_theta, dv], axis=-1)


# The choices of --loss. Algorithm 1 has L_simple itself.
LOSSES: dict[str, Callable[..., Array] | None] = {"simple": None, "vlb": vlb, "hybrid": hybrid}
