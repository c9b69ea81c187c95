"""Training: [DDPM Alg. 1], with the optimiser and the weight average around it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from .adam import adam_update, clip_gradient, learning_rate
from .arrays import Array, per_image
from .ema import ema_update, ramped_decay
from .forward import from_pixels, q_sample
from .loss import l_simple
from .nn.layers import Pass
from .rng import Random

FLIP, TIME, EPS, DROPOUT, CONDITION = range(5)  # what an image's random numbers are forked for


@dataclass(frozen=True)
class Recipe:
    """How to train. The defaults are the paper's, for CIFAR-10. [DDPM App. B]"""

    max_steps: int = 800_000
    batch_size: int = 128
    lr: float = 2e-4
    warmup: int = 5_000
    cooldown: float = 0.0  # the share of the run over which the rate falls to zero
    beta2: float = 0.999
    max_norm: float = 1.0
    ema_decay: float = 0.9999
    flip: bool = True
    seed: int = 0
    loss: str = "simple"  # other names of these two are extensions
    optimizer: str = "adam"


@dataclass
class State:
    """All that training changes: four flat vectors of one layout, and the number of the step."""

    params: Array
    ema: Array
    m: Array
    v: Array
    step: int = 0

    @staticmethod
    def starting_at(params: Array) -> "State":
        return State(params, params.copy(), m=np.zeros_like(params), v=np.zeros_like(params))


class Batch(NamedTuple):
    """Each field has one row for each image, so any rows of a batch are a batch too."""

    x_0: Array
    t: Array
    weight: Array  # its share in the loss: 1 / N makes that the mean
    keys: Array  # of its random numbers
    condition: Array = None  # what else the network is told


class Report(NamedTuple):
    step: int
    loss: Array
    lr: float
    grad_norm: Array


def loss_and_gradient(
    network: Any, abar: Array, run: Pass, batch: Batch, other_loss: Any = None
) -> Array:
    """[DDPM Alg. 1], lines 4 and 5. The gradient is added to `run.grads`."""
    x_0, t, weight, keys, condition = batch
    eps = Random(keys).fork(EPS).normal(*x_0.shape[1:])
    x_t = q_sample(x_0, eps, per_image(abar[t], x_0))
    run.random = Random(keys).fork(DROPOUT)
    eps_theta = network.forward(run, x_t, t, condition)
    if other_loss is None:
        loss, deps_theta = l_simple(eps_theta, eps)
    else:
        loss, deps_theta = other_loss(eps_theta, eps, x_t, batch)
    network.backward(run, per_image(weight, x_0) * deps_theta)
    return (weight * loss).sum()


def descend(state: State, grad: Array, norm: float, lr: float, recipe: Recipe) -> None:
    """One update. A gradient that overflowed is skipped, since it would spoil the weights."""
    if math.isfinite(norm):
        grad = clip_gradient(grad, norm, recipe.max_norm)
        adam_update(state.params, grad, state.m, state.v, state.step, lr, recipe.beta2)
        ema_update(state.ema, state.params, ramped_decay(state.step, recipe.ema_decay))


def train_steps(
    draw: Callable[[int], Batch],
    gradient: Callable[[Array, Batch], tuple[Array, Array, Array]],
    state: State,
    recipe: Recipe,
    descend: Callable[..., None] = descend,
) -> Iterator[Report]:
    """[DDPM Alg. 1]: train `state` in place. `gradient` runs `loss_and_gradient` on the batch."""
    for step in range(state.step + 1, recipe.max_steps + 1):
        loss, grad, norm = gradient(state.params, draw(step))
        lr = learning_rate(step, recipe.lr, recipe.warmup, recipe.cooldown, recipe.max_steps)
        state.step = step
        descend(state, grad, norm, lr, recipe)
        yield Report(step, loss, lr, norm)


def draw_batch(data: Array, T: int, recipe: Recipe, step: int, conditions: Array = None) -> Batch:
    """[DDPM Alg. 1], lines 2 and 3. `data` is uint8 images (N, H, W, C), or floats of any shape."""
    N = recipe.batch_size
    draws = range((step - 1) * N, step * N)  # counted from the start of the run
    random, count = Random.for_images(recipe.seed, draws), len(data)
    chosen = np.array([epoch_order(count, recipe.seed, i // count)[i % count] for i in draws])
    x_0 = data[chosen]
    x_0 = from_pixels(x_0) if x_0.dtype == np.uint8 else x_0
    if recipe.flip and x_0.ndim == 4:
        x_0 = np.where(random.fork(FLIP).chance(0.5, 1, 1, 1), x_0[:, :, ::-1], x_0)
    # t is uniform in 1..T. One from each of N equal stretches gives the same loss with less noise.
    t = 1 + (T * ((np.arange(N) + random.fork(TIME).uniform()) / N)).astype(np.int64)
    condition = None if conditions is None else conditions[chosen]
    return Batch(x_0, t, np.full(N, 1 / N, np.float32), random.keys, condition)


@lru_cache(maxsize=2)
def epoch_order(count: int, seed: int, epoch: int) -> Array:
    return np.random.default_rng([seed, epoch]).permutation(count)
