"""Training on other targets than eps, and on the bound itself. [DDPM Sec. 4.2]"""

from typing import Any

import numpy as np

from ..arrays import Array
from ..forward import Noised
from ..loss import Objective, l_simple
from ..sampling import Estimate
from .bound import step_term
from .learned_variance import hybrid
from .targets import Target

LOSSES = ("simple", "vlb", "hybrid")


def make_objective(xp: Any, loss: str, target: Target, abar: Array, largeness: Array) -> Objective:
    abar, T = xp.asarray(abar), len(abar) - 1

    def x_0_of(output: Array, batch: Noised) -> Array:
        t = batch.t.reshape(-1, 1, 1, 1)
        return target.to_x_0(batch.x_t.astype(np.float64), output, abar[t], abar[t - 1])

    def simple(output: Array, batch: Noised) -> tuple[Array, Array]:
        assert target.ideal is not None
        ideal = target.ideal(batch.x_0, batch.eps, abar[batch.t].reshape(-1, 1, 1, 1))
        return l_simple(output, ideal.astype(output.dtype))

    def vlb(output: Array, batch: Noised) -> tuple[Array, Array]:
        """t is uniform, so T times its one term estimates the sum of all T without bias."""
        estimate = Estimate(x_0_of(output, batch), largeness)
        term, destimate = step_term(xp, estimate, batch.x_0, batch.x_t, batch.t, abar)
        # x_0 is the output times a number, plus a part of x_t: that map is its own transpose.
        doutput = x_0_of(destimate.x_0, batch._replace(x_t=0 * batch.x_t))
        return T * term, (T * doutput).astype(output.dtype)

    if loss == "hybrid":  # its variance must suit the clipped x_0 that the sampler will use
        return hybrid(xp, simple, lambda output, batch: x_0_of(output, batch).clip(-1, 1), abar)
    return simple if loss == "simple" else vlb
