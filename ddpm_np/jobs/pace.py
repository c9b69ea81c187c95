"""Measuring how fast this machine trains: for --dry-run, and for the default run's length."""

import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..io.figures import save_data_picture
from ..memory import network_memory
from ..nn.network import Network
from ..ranks import Alone
from ..training import State
from .start import Start
from .steps import describe, steps_of

BUDGET_SECONDS = 255  # five minutes, less the pictures and a tenth for a machine that slows down
MOST_STEPS = 10_000


def seconds_a_step(start: Start, network: Network, state: State, ranks: Alone) -> float:
    """From real steps on a copy of `state`, with a batch just large enough to fill the machine."""
    recipe = start.header.plan.recipe
    batch = min(recipe.batch_size, min(ranks.everyones(network.full_batch())) * ranks.size)
    trial = replace(recipe, batch_size=batch, max_steps=16)
    marks = [time.monotonic()]
    for report in steps_of(start, network, State.starting_at(state.params.copy()), trial):
        float(report.loss)  # wait for a GPU
        marks.append(time.monotonic())
        if report.step > 2 and ranks.everyones(marks[-1] - marks[1] > 2)[0]:
            break
    return float(max(ranks.everyones(np.median(np.diff(marks))))) * recipe.batch_size / batch


def lengthened(start: Start, seconds: float) -> Start:
    """A faster machine takes more steps. A round number, so that it is mostly the same."""
    plan = start.header.plan
    fit = int(BUDGET_SECONDS / seconds / 500) * 500
    recipe = replace(plan.recipe, max_steps=max(plan.recipe.max_steps, min(fit, MOST_STEPS)))
    return start._replace(header=replace(start.header, plan=replace(plan, recipe=recipe)))


def rehearse(start: Start, network: Network, seconds: float, folder: Path) -> None:
    plan = start.header.plan
    minutes = seconds * plan.recipe.max_steps / 60
    duration = f"{minutes:.1f} minutes" if minutes < 120 else f"{minutes / 60:,.1f} hours"
    memory = network_memory(network, plan.recipe.batch_size, training=True) + start.images.nbytes
    text = (
        f"Would train {describe(start, network)}\n{plan.unet}\n{plan.recipe}\n"
        f"Time: {seconds:.3g} s a step, measured; {duration} in all\n"
        f"Memory: about {memory / 1e9:.2f} GB\n"
    )
    save_data_picture(folder / "data.png", start.images, plan.diffusion.alpha_bars())
    (folder / "plan.txt").write_text(text)
    print(f"{text}What the model will see: {folder / 'data.png'}")
