"""A run's steps: put together from its settings, timed, and fitted into --minutes."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..extensions.guidance import drop_labels
from ..extensions.muon import Muon
from ..extensions.objectives import LOSSES, Tables
from ..extensions.targets import coefficients
from ..io.settings import LARGENESS
from ..nn.unet import UNet
from ..training import Batch, Recipe, Report, State, draw_batch, loss_and_gradient, train_steps
from .model import as_eps
from .presets import make_plan
from .start import Run

# What --minutes chooses from: the last that has time for this many steps.
SIZES: dict[int, dict[str, Any]] = {
    0: {"width": 16, "batch_size": 12},
    1500: {"width": 24, "batch_size": 20},
    6000: {"width": 32, "batch_size": 24},
    12_000: {"width": 48, "batch_size": 32, "dropout": 0.1},
    25_000: {"width": 64, "batch_size": 64, "dropout": 0.1, "blocks": 2},
    60_000: {"width": 128, "batch_size": 128, "dropout": 0.1, "blocks": 2},
}
FINAL_PICTURES = 1200  # take as long as training on this many images


def trainer(run: Run) -> Callable[[State, Recipe], Iterator[Report]]:
    """`training.train_steps`, given the run's data, network, loss and optimiser."""
    diffusion, recipe, unet = run.plan.diffusion, run.plan.recipe, UNet(run.plan.unet)
    abar, backend = diffusion.alpha_bars(), run.backend
    # The output's error is eps's over b. Behind a skip, the loss weighs halfway between the two.
    power = 0 if recipe.loss == "vlb" else 1 if diffusion.skip else 2
    weights = abs(coefficients(diffusion.target, abar)[1]) ** -power

    def draw(recipe: Recipe, step: int) -> Batch:
        batch = draw_batch(run.images, diffusion.timesteps, recipe, step, run.labels)
        batch = batch._replace(weight=(batch.weight * weights[batch.t]).astype(np.float32))
        return batch if run.labels is None else drop_labels(batch, len(diffusion.class_names))

    largeness = LARGENESS.get(diffusion.variance, 0.0)
    tables = Tables(backend.to_device(abar), backend.to_device(weights), largeness)
    network, loss = as_eps(unet, diffusion, backend), LOSSES[recipe.loss]
    other_loss = partial(loss, tables) if loss else None
    work = partial(loss_and_gradient, network, tables.abar, other_loss=other_loss)
    descend = Muon(unet.layout) if recipe.optimizer == "muon" else backend.descend
    gradient = backend.gradient(unet, work)
    return lambda state, how: train_steps(partial(draw, how), gradient, state, how, descend)


def seconds_a_step(run: Run) -> float:
    """From real steps on other weights, with a batch just large enough to fill the machine."""
    recipe, unet, backend = run.plan.recipe, UNet(run.plan.unet), run.backend
    state, ranks = State.starting_at(backend.to_device(unet.layout.initial(0))), backend.ranks
    full = min(ranks.everyones(backend.threads * backend.shard_size(unet, training=True)))
    trial = replace(recipe, batch_size=min(recipe.batch_size, full * ranks.size), max_steps=12)
    marks = [time.perf_counter()]
    for report in trainer(run)(state, trial):
        float(report.loss)  # wait for a GPU
        marks.append(time.perf_counter())
        if report.step > 2 and ranks.everyones(marks[-1] - marks[1] > 1)[0]:
            break
    seconds = max(ranks.everyones(np.median(np.diff(marks[2:]))))
    return float(seconds) * recipe.batch_size / trial.batch_size


def plan_for_time(run: Run, end: float) -> None:
    """Choose the network and the batch, where the user has not, and then the number of steps."""
    plan, steps, shape = run.plan, 0, run.images.data.images.shape[1:]
    free = run.options and plan.preset == "small" and not plan.init
    for least, size in SIZES.items() if free else [(0, {})]:
        if steps < least:  # a larger one would have fewer still
            break
        if run.options and size:  # every rank needs an image
            size = size | {"batch_size": max(size["batch_size"], run.backend.ranks.size)}
            run.plan = make_plan("small", shape, size | run.options)
        if (fitting := steps_until(end, seconds_a_step(run), run)) < least:
            break
        plan, steps = run.plan, fitting
    if run.options:  # it is new
        plan.recipe = replace(plan.recipe, warmup=min(plan.recipe.warmup, steps // 10))
    run.plan = plan.lasting(plan.step + steps) if steps > 100 or not run.was_finished else plan


def steps_until(end: float, seconds: float, run: Run) -> int:
    steps = (end - time.perf_counter()) / seconds
    steps = max(0.9 * steps, steps - FINAL_PICTURES / run.plan.recipe.batch_size)
    return int(run.backend.ranks.everyones(max(1, steps))[0])


def paced(run: Run, end: float | None) -> Iterator[Report]:
    """The run's steps. With an `end`, their number follows the machine's speed as it goes."""
    steps = trainer(run)
    while (first := run.state.step) < (planned := run.plan.recipe.max_steps):
        started, stretch = time.perf_counter(), max(10, planned // 25)
        for report in steps(run.state, run.plan.recipe):
            yield report
            if end and first + stretch <= report.step <= planned - stretch:
                float(report.loss)  # wait for a GPU
                seconds = (time.perf_counter() - started) / (report.step - first)
                run.plan = run.plan.lasting(report.step + steps_until(end, seconds, run))
                break
