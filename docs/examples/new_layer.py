"""A new operation with its backward pass, the check of its gradient, and a bug that is caught.

The operation is RMSNorm (Zhang and Sennrich 2019). This takes a moment, so --quick changes nothing.
"""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[2]))  # the checkout, so nothing need be installed
from ddpm_np.nn.gradient_check import gradient_errors
from ddpm_np.nn.operations import rows
from ddpm_np.nn.parameters import Layout

TOLERANCE = 1e-6


class RMSNorm:
    """y = gamma x / rms(x), over the last axis. The gradient of the loss by `foo` is `dfoo`."""

    def __init__(self, layout, name, channels):
        # A layer holds only the names of its weights. The arrays come with each `run`.
        self.gamma = layout.add(f"{name}.weight", (channels,), mean=1)

    def forward(self, run, x):
        rms = np.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-6)
        x_hat = x / rms
        run.save(self, (x_hat, rms))
        return x_hat * run.weights[self.gamma]

    def backward(self, run, dy):
        """`forward`, read from the bottom up."""
        x_hat, rms = run.restore(self)
        run.add_grad(self.gamma, rows(dy * x_hat).sum(axis=0))  # every pixel used the same gamma
        dx_hat = dy * run.weights[self.gamma]
        return (dx_hat - self.via_rms(dx_hat, x_hat)) / rms

    def via_rms(self, dx_hat, x_hat):
        """Moving one x also moves rms, by x_hat / channels, and so every x_hat of that pixel."""
        return (dx_hat * x_hat).mean(axis=-1, keepdims=True) * x_hat


class BuggyRMSNorm(RMSNorm):
    """The usual mistake: rms is taken for a constant. Nothing crashes, and every shape is right."""

    def via_rms(self, dx_hat, x_hat):
        return 0


# A feature map, (H, W, N, C). Sizes that all differ expose a mixed-up axis, and float64 keeps
# rounding errors far below the tolerance.
x = np.random.default_rng(0).standard_normal((3, 5, 2, 7))

for kind in (RMSNorm, BuggyRMSNorm):
    layout = Layout()
    layer = kind(layout, "norm", channels=7)
    # It nudges each tensor, and compares the change of a loss with what `backward` foretold.
    for name, error in gradient_errors(layer, layout, x).items():
        verdict = "ok" if error < TOLERANCE else "WRONG"
        print(f"{kind.__name__:13} gradient by {name:12} relative error {error:.1e}  {verdict}")
