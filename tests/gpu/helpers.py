"""Small runs, and ways to reach the device, that several test files use."""

import os
import subprocess
import sys
from functools import partial, wraps

import numpy as np
import pytest

import ddpm_np
from ddpm_np.backends.agreement import TINY
from ddpm_np.backends.gpu import launch
from ddpm_np.backends.gpu.card import FastGpu, PlainGpu
from ddpm_np.nn.unet import UNet
from ddpm_np.schedule import alpha_bars, linear_betas
from ddpm_np.training import Recipe, State, draw_batch, loss_and_gradient, train_steps
from tests.helpers import ROOT

IMAGES = np.random.default_rng(0).integers(256, size=(12, 8, 8, 3), dtype=np.uint8)
# With no warm-up, the preset's rate would magnify rounding.
SMALL = {"max_steps": 4, "batch_size": 4, "width": 8, "multipliers": (1, 2), "lr": 1e-3}
TIERS = {"plain": {"reference": True}, "fp32": {"precision": "fp32"}, "fp16": {}}
MIB = 2**20

on_gpu = [pytest.mark.gpu, pytest.mark.usefixtures("cupy")]
emulated = pytest.mark.skipif("CUDA_ON_CPU_HOME" not in os.environ, reason="needs the emulator")


def python(*arguments, **variables):
    settings = os.environ | {name: str(value) for name, value in variables.items()}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=settings, capture_output=True, text=True)


def on_new_device(**variables):
    """Runs the test in a process of its own, on an emulated device with these settings."""

    def decorate(test):
        @wraps(test)
        def relaunch(*args, **fixtures):
            if "ON_NEW_DEVICE" in os.environ:
                return test(*args, **fixtures)
            name = os.environ["PYTEST_CURRENT_TEST"].removesuffix(" (call)")
            settings = {f"CUDA_ON_CPU_{key}": value for key, value in variables.items()}
            result = python("-m", "pytest", "-q", "-m", "gpu", name, ON_NEW_DEVICE=1, **settings)
            assert result.returncode == 0, result.stdout + result.stderr

        return emulated(relaunch)

    return decorate


def backend_for(cupy, tier):
    return PlainGpu(cupy) if tier == "plain" else FastGpu(cupy, tier)


def plant(monkeypatch, right, wrong):
    """A bug in the kernels of the backends that are made from now on."""
    assert any(right in file.read_text() for file in launch.FOLDER.iterdir())
    source = launch.source
    monkeypatch.setattr(launch, "source", lambda *args: source(*args).replace(right, wrong))


def train(out, device="gpu", data=IMAGES, **options):
    options = SMALL | {"dropout": 0.1, "flip": True, "threads": 1} | options
    return ddpm_np.train(data, out=out, device=device, **options)


def logged(run, file="log.csv", column="loss"):
    return np.genfromtxt(f"{run}/{file}", delimiter=",", names=True)[column]


def start_training(backend, images=IMAGES, config=TINY, loss=loss_and_gradient, **recipe):
    """The state, and the iterator that trains it."""
    unet, abar = UNet(config), backend.to_device(alpha_bars(linear_betas(1000)))
    state = State.starting_at(backend.to_device(unet.layout.initial(0)))
    recipe = Recipe(**{"batch_size": 4, "lr": 2e-3, "warmup": 0} | recipe)
    gradient = backend.gradient(unet, partial(loss, unet, abar))
    draw = partial(draw_batch, images, 1000, recipe)
    return state, train_steps(draw, gradient, state, recipe, backend.descend)


def pixel_difference(a, b):
    return np.abs(a.astype(int) - b)
