"""The first diffusion experiment (Sohl-Dickstein et al. 2015): points on a spiral, and back.

The method never asks for images, nor for a U-Net. Here it gets points and a small MLP.
In the picture, the top row is the forward process and the bottom row the learned reverse one.
"""

import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

sys.path.insert(0, str(Path(__file__).parents[2]))  # the checkout, so nothing need be installed
from ddpm_np.forward import q_sample
from ddpm_np.io.figures import grid
from ddpm_np.nn.layers import Dense, Pass
from ddpm_np.nn.parameters import Layout
from ddpm_np.sampling import ancestral
from ddpm_np.schedule import alpha_bars, cosine_betas
from ddpm_np.training import Recipe, State, draw_batch, loss_and_gradient, train_steps

threadpool_limits(1)  # these matrices are so small that more threads would only wait
T, STEPS = 100, 1500 if "--quick" in sys.argv else 6000
FREQUENCIES = np.array([0.5, 1, 2, 4, 8])


class MLP:
    """eps_theta(x_t, t). It is given waves of its inputs, from which sharp bends come easily."""

    def __init__(self, layout, width=64):
        inputs = [3 * 2 * len(FREQUENCIES), width, width]
        self.hidden = [Dense(layout, f"hidden.{i}", c_in, width) for i, c_in in enumerate(inputs)]
        self.out = Dense(layout, "out", width, 2)

    def forward(self, run, x_t, t, condition=None):
        angles = np.kron(np.column_stack([x_t, 4 * t / T]), FREQUENCIES).astype(np.float32)
        h = np.hstack([np.sin(angles), np.cos(angles)])
        for dense in self.hidden:
            z = dense.forward(run, h)
            run.save((dense, "silu"), z)
            h = run.ops.silu(z)
        return self.out.forward(run, h)

    def backward(self, run, deps_theta):
        dh = self.out.backward(run, deps_theta.astype(np.float32))
        for dense in reversed(self.hidden):
            dz = run.ops.silu_backward(dh, run.restore((dense, "silu")))
            dh = dense.backward(run, dz)


def gradient(params, batch):
    grad = np.zeros_like(params)
    loss = loss_and_gradient(mlp, abar, Pass(layout.views(params), layout.views(grad)), batch)
    return loss, grad, np.linalg.norm(grad)


def scatter(points):
    counts, _, _ = np.histogram2d(*points.T, bins=128, range=[(-3, 3), (-3, 3)])
    return np.where(counts, 0, 255).astype(np.uint8)[..., None]


# A turn and a half, 0.9 apart. The square root spaces the points evenly along the spiral.
angle = np.pi * np.sqrt(np.linspace(1.5**2, 4.5**2, 2000))
roll = np.column_stack([angle * np.cos(angle), angle * np.sin(angle)]) / 7

abar, rng = alpha_bars(cosine_betas(T)), np.random.default_rng(0)
layout = Layout()
mlp = MLP(layout)
recipe = Recipe(STEPS, batch_size=256, lr=1e-2, warmup=100, cooldown=1.0)
state = State.starting_at(layout.initial(seed=0))
for report in train_steps(partial(draw_batch, roll, T, recipe), gradient, state, recipe):
    if report.step % (STEPS // 5) == 0:
        print(f"step {report.step} of {STEPS}: loss {report.loss:.3f}")


def eps_theta(x_t, t):
    return mlp.forward(Pass(layout.views(state.ema)), x_t, np.full(len(x_t), t))


def noise(t):
    return rng.standard_normal(roll.shape)


x_T, times = noise(T), range(T, -1, -1)
reverse = [x_T, *ancestral(eps_theta, x_T, abar, times, noise, clip=lambda x_0: x_0.clip(-3, 3))]

distances = np.linalg.norm(reverse[-1][:, None] - roll, axis=-1)  # (samples, points of the roll)
on_roll = distances.min(axis=1) < 0.05
shares = np.histogram(distances.argmin(axis=1)[on_roll], 20, (0, len(roll)))[0] / len(x_T)
print(f"Within 0.05 of the roll: {on_roll.mean():.1%} of the samples")
print(f"Each twentieth of its length has from {shares.min():.1%} to {shares.max():.1%} of them")

shown = [0, 5, 10, 20, T]
panels = [q_sample(roll, noise(t), abar[t]) for t in shown] + [reverse[T - t] for t in shown[::-1]]
path = time.strftime("swiss_roll_%Y-%m-%d_%H%M%S.png")
grid([scatter(points) for points in panels], columns=len(shown)).save(path)
print(f"Wrote {path}")
