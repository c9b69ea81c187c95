"""Fast code runs only while it agrees with the code that is read. This is the comparison."""

from functools import partial

import numpy as np

from ..arrays import Array
from ..nn.config import UNetConfig
from ..nn.gradient_check import random_weights
from ..nn.unet import UNet
from ..schedule import alpha_bars, linear_betas
from ..training import Recipe, State, draw_batch, loss_and_gradient
from .backend import Backend, Weights

# Tiny, yet with every kind of layer.
TINY = UNetConfig((8, 8), 3, (16, 32), blocks=1, attention_levels=(), groups=4, dropout=0.2)
UPDATE_TOLERANCE = 1e-4  # the optimiser is float32 on every backend


def trial(backend: Backend, config: UNetConfig = TINY, batch: int = 4) -> dict[str, Array]:
    """The results of a training step and of a call as in sampling, by name.

    On a GPU two others come first: it launches one directly, records one, and then replays.
    """
    rng, unet, results = np.random.default_rng(0), UNet(config), dict[str, Array]()
    start = np.concatenate([*random_weights(unet.layout).values()], None, dtype=np.float32)
    images = rng.integers(256, size=(batch, *config.image_size, config.channels), dtype="uint8")
    params, abar = backend.to_device(start.copy()), backend.to_device(alpha_bars(linear_betas(50)))
    gradient = backend.gradient(unet, partial(loss_and_gradient, unet, abar))
    weights, forward = Weights(unet, backend.to_device(start)), backend.recorded(unet.forward)
    for step in (3,) if backend.xp is np else (1, 2, 3):
        params[...] = backend.to_device(start * np.float32(step / 3))
        drawn = draw_batch(images, 50, Recipe(batch_size=batch), step)
        loss, grad, norm = gradient(params, drawn)
        outputs = backend.map(forward, weights, (drawn.x_0, drawn.t))
        results["the output"] = np.concatenate([backend.to_host(part) for part in outputs])
        results["the loss"], results["the gradient's norm"] = float(loss), float(norm)
        for name, view in unet.layout.views(backend.to_host(grad)).items():
            results[f"the gradient of {name}"] = view

    vectors = rng.random((5, 1000), np.float32)
    params, ema, m, v, grad = (backend.to_device(vector.copy()) for vector in vectors)
    state = State(params, ema, m, v, step=7)
    backend.descend(state, grad, backend.norm(grad), 0.5, Recipe(max_norm=9.0))
    for name, before in zip(("params", "ema", "m", "v"), vectors, strict=False):
        results[f"the update of {name}"] = backend.to_host(getattr(state, name)) - before
    return results


def disagreement(backend: Backend, config: UNetConfig = TINY, batch: int = 4) -> tuple[float, str]:
    """The worst relative error as a multiple of its tolerance, and what has it."""
    found, errors = trial(backend, config, batch), []
    for name, expected in trial(Backend(), config, batch).items():
        error = np.linalg.norm(found[name] - expected) / (np.linalg.norm(expected) + 1e-30)
        tolerance = UPDATE_TOLERANCE if "update" in name else backend.tolerance
        errors.append((float(np.nan_to_num(error, nan=np.inf)) / tolerance, name))
    return max(errors)
