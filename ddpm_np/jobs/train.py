"""A training run: from the user's options to a run folder."""

import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from ..classes import listing
from ..io.checkpoint import FILE_NAME
from ..io.datasets import ImageSize
from ..io.errors import require, require_int
from ..io.figures import save_data_picture
from ..io.outputs import PathLike, locked, new_folder, require_unused
from ..io.progress import say
from ..memory import require_room
from ..model import Model
from ..nn.network import Network
from ..presets import given
from ..ranks import Alone, world
from ..training import State
from .load import Source, newest_run
from .pace import lengthened, rehearse, seconds_a_step
from .run import Run
from .signals import deferred_signals
from .start import Start, new_start, resumed_start, starting_state
from .steps import describe, steps_of


def train(
    data: Any = None,
    *,
    out: PathLike | None = None,
    resume: PathLike | bool | None = None,
    dry_run: bool = False,
    preset: str | None = None,
    init: Source = None,
    image_size: ImageSize | None = None,
    channels: int | None = None,
    max_steps: int | None = None,
    max_minutes: float | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    ema_decay: float | None = None,
    save_every: int | None = None,
    width: int | None = None,
    multipliers: Sequence[int] | None = None,
    blocks: int | None = None,
    attention: Sequence[int] | int | None = None,
    dropout: float | None = None,
    flip: bool | None = None,
    timesteps: int | None = None,
    schedule: str | None = None,
    predict: str | None = None,
    loss: str | None = None,
    conditional: bool | None = None,
    device: str = "auto",
    threads: int | None = None,
    precision: str | None = None,
    seed: int | None = None,
) -> Model:
    """Train on anything that `load_data` takes, and return the model with its EMA weights.

    The keywords mirror the flags of train.py. Those left out come from the preset, or
    from the run that is resumed.
    """
    options, called, ranks = given(locals()), time.monotonic(), world()
    with ranks.failing_together(), ExitStack() as held:
        if save_every is not None:
            require_int("--save-every", save_every, 1, 10**9)
        minutes = math.inf if max_minutes is None else max_minutes
        require(isinstance(minutes, Real) and minutes > 0, "--max-minutes must be above 0")
        require(not (dry_run and (resume or ranks.size > 1)), "--dry-run is for a new run, alone")
        if attention is not None:
            options["attention"] = sorted(np.atleast_1d(attention).tolist())

        if resume:
            folder = folder_to_resume(resume, out)
            if ranks.rank == 0:
                held.enter_context(locked(folder))
            start = resumed_start(folder / FILE_NAME, data, options)
        else:
            require_unused(out, hint=", or carry on its run with --resume")
            start = new_start(data, options)
        plan = start.header.plan
        require(plan.recipe.batch_size >= ranks.size, f"--batch-size is below {ranks.size} ranks")
        network = ranks.training_network(plan.unet, ranks.select_ops(device, threads, precision))
        require_room(network, math.ceil(plan.recipe.batch_size / ranks.size), training=True)
        agreed = len(set(ranks.everyones((start.header.step, start.header.origin.data_crc)))) == 1
        require(agreed, "the ranks see different data or checkpoints; use a shared file system")
        state = starting_state(start, network)
        timed = not (resume or init or max_steps) and start.header.origin.preset == "small"
        seconds = seconds_a_step(start, network, state, ranks) if timed or dry_run else math.nan
        if timed:
            start = lengthened(start, seconds)

        if not resume:
            folder = ranks.everyones(None if ranks.rank else new_folder(out, "runs"))[0]
        if dry_run:
            rehearse(start, network, seconds, folder)
        else:
            if ranks.rank == 0 and not resume:
                held.enter_context(locked(folder))
            work(start, network, state, folder, called + 60 * minutes, ranks)
    return Model(network, plan.diffusion, state.ema)


def folder_to_resume(resume: PathLike | bool, out: PathLike | None) -> Path:
    named = [Path(path).expanduser() for path in (resume, out) if path and path is not True]
    named = [path.parent if path.name == FILE_NAME else path for path in named]
    require(
        len({path.resolve() for path in named}) < 2,
        "--resume carries on in the run's own folder; leave out --out",
    )
    folder = named[0] if named else newest_run()
    require((folder / FILE_NAME).is_file(), f"{folder} holds no {FILE_NAME} to resume from")
    return folder


def work(
    start: Start, network: Network, state: State, folder: Path, deadline: float, ranks: Alone
) -> None:
    plan = start.header.plan
    reports = steps_of(start, network, state, plan.recipe)
    with deferred_signals() as signals:
        stopped: list[int] = []

        def should_stop() -> bool:
            """All ranks must stop after the same step, whichever of them got the signal."""
            votes = ranks.everyones((signals[:1], time.monotonic() > deadline))
            stopped.extend(number for numbers, _ in votes for number in numbers)
            return bool(stopped) or votes[0][1]

        if ranks.rank:
            next((report for report in reports if should_stop()), None)
        else:
            run = Run(folder, start.header, network, state)
            run.begin()
            save_data_picture(folder / "data.png", start.images, plan.diffusion.alpha_bars())
            resumed = f", from step {state.step:,}" if state.step else ""
            say(f"Training {describe(start, network)}{resumed}, in {folder}")
            if plan.diffusion.class_names:
                say(f"The classes: {listing(plan.diffusion.class_names)}")
            run.follow(reports, should_stop)
            if state.step < plan.recipe.max_steps:
                say(f"Saved step {state.step:,}. To carry on: python train.py --resume {folder}")
        ranks.everyones("saved")  # a rank that left sooner would have the launcher end the rest
        signals += stopped
    if ranks.rank == 0:
        run.draw("samples.png", side=8, steps=50)
        say(f"Wrote {folder / 'samples.png'}. For more: python sample.py --model {folder}")
        if start.header.step == plan.recipe.max_steps:
            say("That run was finished already. To extend it, add a larger --max-steps")
