"""Training: [DDPM Alg. 1], with the optimiser and the weight average around it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from .adam import adam_update, clip_gradient, learning_rate
from .arrays import Array
from .ema import ema_update, ramped_decay
from .forward import Noised, from_pixels, q_sample
from .loss import Objective, l_simple
from .nn.network import Inputs, Network
from .rng import Random

DrawEps = Callable[[Random, tuple[int, ...], Array], Array]  # (source, image shape, abar_t) -> eps
Labeller = Callable[[Array, Random], Array]  # which images were chosen -> their classes, or None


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
    loss: str = "simple"
    offset_noise: float = 0.0
    seed: int = 0


@dataclass
class State:
    """All that training changes: four flat vectors of one layout, and the steps done."""

    params: Array
    ema: Array
    m: Array
    v: Array
    step: int = 0

    @staticmethod
    def starting_at(params: Array) -> "State":
        return State(params, ema=params.copy(), m=0 * params, v=0 * params)


class Report(NamedTuple):
    """One step's figures. Those that are arrays stay on the device until someone reads them."""

    step: int
    loss: Array
    lr: float
    grad_norm: Array


def train_steps(
    network: Network,
    state: State,
    images: Array,
    abar: Array,
    recipe: Recipe,
    objective: Objective = lambda eps_theta, batch: l_simple(eps_theta, batch.eps),
    draw_eps: DrawEps = lambda random, shape, abar_t: random.normal(*shape),
    label: Labeller = lambda chosen, random: None,
) -> Iterator[Report]:
    """Train `state` in place on uint8 `images` (N, H, W, C), yielding after each step.

    The last three defaults are the paper's. They are where extensions plug in.
    """
    ops, xp = network.ops, network.ops.xp
    T, batch = len(abar) - 1, recipe.batch_size
    images, abar = xp.asarray(images), xp.asarray(abar)

    @ops.replayable
    def train_step(chosen: Array, keys: Array, step: int, lr: float, decay: float) -> Array:
        for_flip, for_t, for_eps, for_dropout, for_label = map(Random(xp, keys).fork, range(5))
        x_0 = from_pixels(images[chosen])
        if recipe.flip:
            x_0 = xp.where(for_flip.chance(0.5, 1, 1, 1), x_0[:, :, ::-1], x_0)
        t = stratified_times(for_t, T)
        abar_t = abar[t].reshape(-1, 1, 1, 1)
        eps = draw_eps(for_eps, x_0.shape[1:], abar_t)
        x_t = q_sample(x_0, eps, abar_t).astype(np.float32)

        def loss_of(output: Array, rows: slice) -> tuple[Array, Array]:
            return objective(output, Noised(x_0[rows], t[rows], eps[rows], x_t[rows]))

        inputs = Inputs(x_t, t, for_dropout, label(chosen, for_label))
        loss, grad = network.gradient(state.params, inputs, loss_of)
        norm = ops.norm(grad)
        vectors = grad, state.params, state.ema, state.m, state.v
        ops.elementwise(descend, vectors, norm, step, lr, decay, recipe)
        return loss, norm

    for step in range(state.step + 1, recipe.max_steps + 1):
        draws = range((step - 1) * batch, step * batch)  # counted from the start of the run
        chosen = xp.asarray(shuffled(draws, len(images), recipe.seed))
        keys = Random.for_images(xp, recipe.seed, draws).keys
        lr = learning_rate(step, recipe.lr, recipe.warmup, recipe.cooldown, recipe.max_steps)
        loss, norm = train_step(chosen, keys, step, lr, ramped_decay(step, recipe.ema_decay))
        state.step = step
        yield Report(step, loss, lr, norm)


def descend(
    vectors: tuple[Array, ...], norm: float, step: int, lr: float, decay: float, recipe: Recipe
) -> None:
    """One update. A gradient that overflowed is skipped, since it would spoil the weights."""
    grad, params, ema, m, v = vectors
    if math.isfinite(norm):
        adam_update(
            params, clip_gradient(grad, norm, recipe.max_norm), m, v, step, lr, recipe.beta2
        )
        ema_update(ema, params, decay)


def stratified_times(random: Random, T: int) -> Array:
    """t uniform in 1..T, one from each of N equal stretches: the same loss with less noise."""
    count = len(random.keys)
    fractions = (random.xp.arange(count) + random.uniform()) / count
    return 1 + (T * fractions).astype(np.int64)


def shuffled(draws: range, count: int, seed: int) -> Array:
    """Which of `count` images each draw takes. Every epoch is a new permutation of them all."""
    return np.array([epoch_order(count, seed, draw // count)[draw % count] for draw in draws])


@lru_cache(maxsize=2)
def epoch_order(count: int, seed: int, epoch: int) -> Array:
    return np.random.default_rng([seed, epoch]).permutation(count)
