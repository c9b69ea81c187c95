"""Small data, small networks, and denoisers whose answer is known."""

import shlex
import time
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from ddpm_np.app.main import main
from ddpm_np.app.model import Model, as_eps
from ddpm_np.app.route import SAMPLERS
from ddpm_np.backends.cpu.fast_cpu import CpuBackend
from ddpm_np.forward import eps_from_x_0, from_pixels
from ddpm_np.io.settings import Diffusion
from ddpm_np.nn.unet import UNet
from tests.cases import ODD

ROOT = Path(__file__).parents[1]
TINY = {"width": 8, "multipliers": (1, 2), "batch_size": 8, "device": "cpu", "threads": 1}
TINY_FLAGS = "--width 8 --multipliers 1,2 --batch-size 4 --image-size 8 --timesteps 20 --threads 1"


def blobs(count, seed=0, size=(8, 8), channels=1):
    """A bright spot somewhere on black."""
    rng = np.random.default_rng(seed)
    y, x = np.indices(size)[..., None]
    cy, cx = (rng.uniform(0, side, (count, 1, 1, 1)) for side in size)
    colour = rng.uniform(150, 255, (count, 1, 1, channels))
    return (colour * np.exp(-((y - cy) ** 2 + (x - cx) ** 2) / 8)).astype(np.uint8)


def random_params(layout, seed=0):
    """Initial weights leave most layers silent, which would hide mistakes."""
    rng, params = np.random.default_rng(seed), layout.initial(seed)
    for tensor in layout.views(params).values():
        tensor += rng.normal(size=tensor.shape) * 0.5 / max(16, tensor[..., 0].size) ** 0.5
    return params


def fitted(config, diffusion):
    labels = len(diffusion.class_names) + bool(diffusion.class_names)
    return replace(config, labels=labels, outputs=1 + (diffusion.variance == "learned"))


def random_model(config=ODD, diffusion=None, backend=None):
    diffusion = diffusion or Diffusion()
    config = fitted(config, diffusion)
    return Model(config, diffusion, random_params(UNet(config).layout), backend or CpuBackend(1))


def mixture_x_0(x_t, abar_t, means, std, weights):
    """E[x_0 | x_t] where each pixel is drawn from a mixture of Gaussians."""
    variance = abar_t * std**2 + 1 - abar_t
    offsets = np.stack([x_t - abar_t**0.5 * mean for mean in means])
    fits = -(offsets**2) / (2 * variance)
    odds = np.stack([w * np.exp(fit - fits.max(0)) for w, fit in zip(weights, fits, strict=True)])
    shrunk = abar_t**0.5 * std**2 / variance * offsets
    guesses = np.stack([mean + part for mean, part in zip(means, shrunk, strict=True)])
    return (odds * guesses).sum(0) / odds.sum(0)


def mixture_denoiser(abar, means, std, weights=(1,)):
    return lambda x, t: eps_from_x_0(x, mixture_x_0(x, abar[t], means, std, weights), abar[t])


def no_clip(x_0):
    return x_0


class GaussianModel(Model):
    """The best possible network for pixels drawn from N(MEAN, STD^2), for each target.

    With classes, the first is SHIFT darker, the second SHIFT lighter, and any class is neither.
    """

    MEAN, STD, SHIFT = 0.2, 0.15, 0.1

    def __init__(self, diffusion, backend=None):
        config, backend = fitted(ODD, diffusion), backend or CpuBackend(1)
        super().__init__(config, diffusion, np.zeros(UNet(config).layout.size, "float32"), backend)
        self.raw, self.network, self.calls = self, as_eps(self, diffusion, backend), []

    def forward(self, run, x_t, t, labels=None):
        x_t, t = self.backend.to_host(x_t), self.backend.to_host(t)
        self.calls.append(int(t[0]))
        shift = 0 if labels is None else np.array([-1, 1, 0])[self.backend.to_host(labels)]
        centre = self.MEAN + self.SHIFT * np.reshape(shift, (-1, 1, 1, 1))
        abar, before = (np.reshape([self.abar[i] for i in u], (-1, 1, 1, 1)) for u in (t, t - 1))
        spread = abar * self.STD**2 + 1 - abar
        x_0 = centre + abar**0.5 * self.STD**2 / spread * (x_t - abar**0.5 * centre)
        eps, beta = (x_t - abar**0.5 * x_0) / (1 - abar) ** 0.5, 1 - abar / before
        mean = (x_t - beta / (1 - abar) ** 0.5 * eps) / (1 - beta) ** 0.5
        v = abar**0.5 * eps - (1 - abar) ** 0.5 * x_0
        outputs = {"eps": eps, "x0": x_0, "v": v, "mean": (mean - x_t) / beta**0.5}
        output = outputs[self.diffusion.target]
        if self.diffusion.variance == "learned":
            small = np.maximum(1 - before, 1e-9) / (1 - abar)  # both as shares of beta
            true = (before * self.STD**2 + 1 - before) / spread
            largeness = np.where(before < 1, 1 - np.log(true) / np.log(small), 0)
            output = np.concatenate([output, 2 * largeness - 1 + 0 * output], axis=-1)
        return self.backend.xp.asarray(output.astype(np.float32))


def check_every_combination(backend, schedule, predict):
    """Guided by W, a class's Gaussian moves W times as far, and keeps its spread."""
    variance = "small" if predict == "mean" else "learned"
    model = GaussianModel(Diffusion(1000, schedule, predict, variance, 1.0, ("a", "b")), backend)
    for sampler, guidance in product(SAMPLERS, (0, 1, 3)):
        options = {"sampler": sampler, "spacing": "logsnr", "guidance": guidance}
        x = from_pixels(model.sample(4, steps=30, class_="b", **options))
        assert x.mean() == pytest.approx(model.MEAN + guidance * model.SHIFT, abs=0.02), options
        assert x.std() == pytest.approx(model.STD, rel=0.25), options


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()
        time.sleep(0.002)


def logged_steps(run):
    path = Path(run, "log.csv")
    return [row.split(",")[0] for row in path.read_text().splitlines()[1:]] if path.exists() else []


def command(line):
    return main(shlex.split(line.replace("\\", "/")))


def refusal(capsys, line):
    """The message of a command that must end with status 2 and one line."""
    capsys.readouterr()
    assert command(line) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert message.startswith("error: ")
    return message
