"""Knowing a run: its loss at fixed noise, and whether its samples are copies."""

import math

import numpy as np

from ..arrays import Array, per_image
from ..backends.threads import blocks
from ..forward import from_pixels, q_sample
from ..loss import l_simple
from ..rng import Random
from .start import MEASURED, Run

SHARE = 0.02  # of the run's time for measuring; an image costs a third of what it does in training
SEARCHED = 2**28  # values of a larger dataset that are searched for copies
COPY = 1 / 3  # a copy is nearer to its original than this share of the way to the next image
MEMORISING = "it needs more images, or else --flip, --dropout 0.2 or a shorter run"


def measured_count(run: Run) -> int:
    """Of each kind. Very short runs measure fewer."""
    return min(MEASURED, max(2, run.plan.recipe.max_steps * run.plan.recipe.batch_size // 100))


def steps_between_measurements(run: Run) -> int:
    least = 2 * measured_count(run) / 3 / run.plan.recipe.batch_size / SHARE
    return 10 * math.ceil(max(least, run.plan.recipe.max_steps / 200) / 10)


def fixed_losses(run: Run, count: int) -> tuple[float, float]:
    """L_simple on held-out and on training images, both with the same t and eps every time."""
    model, T = run.model(), run.plan.diffusion.timesteps
    count = min(count, len(run.held_out) or count)
    chosen = np.resize(np.random.default_rng(1).permutation(len(run.images)), count)
    sets = [images for images in (run.held_out[:count], run.images[chosen]) if len(images)]
    t = np.tile(1 + ((np.arange(count) + 0.5) * T / count).astype(np.int64), len(sets))
    eps = Random.for_images(0, [*range(count)] * len(sets)).normal(*model.image_shape)
    x_t = q_sample(from_pixels(np.concatenate(sets)), eps, per_image(np.array(model.abar)[t], eps))
    output = model.map(model.network.forward, x_t.astype(np.float32), t, model.labels(None, len(t)))
    losses, _ = l_simple(output[..., : eps.shape[-1]], eps)
    means = losses.reshape(-1, count).mean(axis=1).tolist()
    return means[0] if len(run.held_out) else math.nan, means[-1]


def nearest_images(samples: Array, run: Run) -> tuple[Array, int]:
    """Each sample's nearest training image, mirrored if they were, and how many are copies."""
    size, x = samples[0].size, from_pixels(samples).reshape(len(samples), -1)
    searched = np.arange(0, len(run.images), math.ceil(len(run.images) * size / SEARCHED))
    ways = [slice(None), slice(None, None, -1)] if run.plan.recipe.flip else [slice(None)]
    parts = []
    for part in blocks(len(searched), size / 64):
        y = np.stack([run.images[searched[part]][:, :, way] for way in ways], axis=1)
        y = from_pixels(y).reshape(-1, size)
        parts.append((x * x).sum(1)[:, None] - 2 * x @ y.T + (y * y).sum(1))
    distances = np.concatenate(parts, axis=1).clip(0) ** 0.5
    best, least = distances.argmin(axis=1), distances.min(axis=1, keepdims=True)
    others = np.where(distances > 1.05 * least + 0.1, distances, np.inf)  # not its duplicates
    images = [run.images[searched[i // len(ways)]][:, ways[i % len(ways)]] for i in best]
    return np.array(images), int((least[:, 0] < COPY * others.min(axis=1)).sum())


def diagnosis(measured: Array, fine_tuned: bool) -> str:
    """What the columns of held_out.csv have to say, if anything."""
    steps, held_out, train = measured
    if steps[0] == 0 and steps[-1] >= 30 and train[-1] > (1.2 if fine_tuned else 0.75) * train[0]:
        found = f"It learned next to nothing: the loss went from {train[0]:.3g} to {train[-1]:.3g}"
        return f"{found}. Leave --lr at its default, or try another that is nearer to it"
    best = held_out.argmin()
    if held_out[-1] > 1.05 * held_out[best] and train[-1] < train[best]:
        found = f"rose by {held_out[-1] / held_out[best] - 1:.0%} after step {steps[best]:,.0f}"
        return f"It is memorising: the held-out loss {found}. So {MEMORISING}"
    return ""
