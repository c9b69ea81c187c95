"""Algorithms 1 and 2 of Ho et al. 2020, line by line, in a loop of your own. It draws clothes."""

import sys
import time
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

sys.path.insert(0, str(Path(__file__).parents[2]))  # the checkout, so nothing need be installed
from ddpm_np import adam, load_data, schedule, select_backend
from ddpm_np.backends.backend import Weights
from ddpm_np.forward import from_pixels, q_posterior, q_sample, to_pixels, x_0_from_eps
from ddpm_np.io.figures import grid
from ddpm_np.loss import l_simple
from ddpm_np.nn.unet import UNet, UNetConfig

threadpool_limits(1)  # these matrices are so small that more threads would only wait
N = 12  # images at a time
T, steps = (10, 60) if "--quick" in sys.argv else (200, 2500)
abar = schedule.alpha_bars(schedule.cosine_betas(T))
images, backend, rng = load_data().images, select_backend("cpu"), np.random.default_rng(0)
unet = UNet(UNetConfig((28, 28), 1, widths=(16, 32, 32), blocks=1, attention_levels=(), groups=4))
params = unet.layout.initial(seed=0)  # all the weights, as one flat vector
m, v = np.zeros_like(params), np.zeros_like(params)  # Adam's running means

for step in range(1, steps + 1):  # Algorithm 1: learn to see the noise in a noisy image
    x_0 = from_pixels(rng.choice(images, N))
    t = rng.integers(1, T + 1, N)
    eps = rng.standard_normal(x_0.shape)
    x_t = q_sample(x_0, eps, abar[t].reshape(N, 1, 1, 1))
    grad = np.zeros_like(params)
    run = backend.begin(Weights(unet, params), grad, N)  # one trip through the network and back
    loss, deps_theta = l_simple(unet.forward(run, x_t, t), eps)
    unet.backward(run, deps_theta / N)  # adds the gradient of the mean loss to `grad`
    lr = adam.learning_rate(step, peak=3e-3, warmup=20, cooldown=1.0, max_steps=steps)
    adam.adam_update(params, grad, m, v, step, lr, beta2=0.98)
    if step % (steps // 10) == 0:
        print(f"step {step} of {steps}: loss {loss.mean():.3f}")

x = rng.standard_normal((32, 28, 28, 1))
run = backend.begin(Weights(unet, params), None, len(x))  # no gradient this time
for t in range(T, 0, -1):  # Algorithm 2: from pure noise, take a little away at each step
    eps_theta = unet.forward(run, x, np.full(len(x), t))
    x_0 = x_0_from_eps(x, eps_theta, abar[t]).clip(-1, 1)
    mean, variance = q_posterior(x_0, x, abar[t], abar[t - 1])  # the variance is 0 at t = 1
    x = mean + variance**0.5 * rng.standard_normal(x.shape)
path = time.strftime("own_loop_%Y-%m-%d_%H%M%S.png")
grid(to_pixels(x), columns=8).save(path)
print(f"Wrote {path}")
