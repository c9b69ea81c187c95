"""What the U-Net may output in place of eps. Each is eps_theta = a x_t + b output, in disguise.

So a wrapper turns any of them into the network that Algorithms 1 and 2 expect.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..arrays import Array, per_image
from ..nn.layers import Pass


def from_mean(abar: Array, beta: Array) -> tuple[Array, Array]:
    """[DDPM Eq. 11] solved for eps. The mean lies within about beta of x_t, finer than a network
    can copy its input. So the output is the step from x_t to the mean, in units of sqrt(beta).
    """
    scale = (1 - abar) ** 0.5 / beta
    return scale * (1 - (1 - beta) ** 0.5), -scale * ((1 - beta) * beta) ** 0.5


TARGETS: dict[str, Callable[[Array, Array], tuple[Array, Array]]] = {  # (abar_t, beta_t) -> a, b
    "eps": lambda abar, beta: (0 * abar, 1 + 0 * abar),
    "x0": lambda abar, beta: ((1 - abar) ** -0.5, -((abar / (1 - abar)) ** 0.5)),
    # Salimans and Ho 2022: eps where there is little noise, and -x_0 where there is much.
    "v": lambda abar, beta: ((1 - abar) ** 0.5, abar**0.5),
    "mean": from_mean,
}


def coefficients(target: str, abar: Array) -> Array:
    """a and b for each t, in float64: near t = T, x_0 hangs on the last digits of eps."""
    return np.pad(TARGETS[target](abar[1:], 1 - abar[1:] / abar[:-1]), ((0, 0), (1, 0)), "edge")


class AsEps:
    """`network`, seen as one that predicts eps. Channels beyond those of x_t pass through."""

    def __init__(self, network: Any, a: Array, b: Array) -> None:
        self.network, self.a, self.b = network, a, b

    def forward(self, run: Pass, x_t: Array, t: Array, condition: Array = None) -> Array:
        a, b, C = per_image(self.a[t], x_t), per_image(self.b[t], x_t), x_t.shape[-1]
        run.save(self, (b, C))
        output = self.network.forward(run, x_t, t, condition).astype(np.float64)
        output[..., :C] = a * x_t + b * output[..., :C]
        return output

    def backward(self, run: Pass, deps_theta: Array) -> tuple[Array, Array]:
        """The dx that it returns is the network's own, without the path through a."""
        (b, C), doutput = run.restore(self), deps_theta.copy()
        doutput[..., :C] *= b
        return self.network.backward(run, doutput)
