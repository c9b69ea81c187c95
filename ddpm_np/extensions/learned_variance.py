"""Learning the reverse step's variance (Nichol and Dhariwal 2021, arXiv 2102.09672).

The network has a second output for each pixel, which places that pixel's variance between the
small and the large one. `sampling.p_step` does the interpolation. [Improved DDPM Eq. 15]
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..arrays import Array
from ..forward import Noised
from ..loss import Objective
from ..sampling import Estimate
from .bound import step_term

BOUND_WEIGHT = 0.001


def largeness_of(v: Array) -> Array:
    """An output of -1 means small and 1 means large, as in the authors' code and in diffusers."""
    return (v + 1) / 2


def hybrid(xp: Any, simple: Objective, x_0_of: Callable[..., Array], abar: Array) -> Objective:
    """[Improved DDPM Eq. 16]: L_simple teaches the mean, and the bound only the variance."""
    weight = BOUND_WEIGHT * (len(abar) - 1)  # one term stands for all T

    def objective(output: Array, batch: Noised) -> tuple[Array, Array]:
        prediction, v = xp.split(output, 2, axis=-1)
        loss, dprediction = simple(prediction, batch)
        estimate = Estimate(x_0_of(prediction, batch), largeness_of(v.astype(np.float64)))
        term, destimate = step_term(xp, estimate, batch.x_0, batch.x_t, batch.t, abar)
        dv = (weight / 2 * destimate.largeness).astype(output.dtype)
        return loss + weight * term, xp.concatenate([dprediction, dv], axis=-1)

    return objective
