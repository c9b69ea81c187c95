"""A training run: from the user's options to a run folder."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from importlib import import_module
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from ..backends.backend import Backend
from ..io.checkpoint import FILE_NAME
from ..io.datasets import ImageSize
from ..io.errors import UserError, keywords_checked, require, require_int, require_number
from ..io.figures import save_data_picture
from ..io.outputs import PathLike, command_line, locked, new_folder, require_unused
from ..io.progress import progress_bar, say
from ..nn.unet import UNet
from ..training import Report, State
from .device import select_backend
from .journal import Journal
from .launcher import deferred_signals, job, require_one_job
from .load import Source, newest_run
from .memory import WORKER_BYTES, network_memory, require_room
from .model import Model
from .pace import paced, plan_for_time, seconds_a_step
from .request import listing
from .start import Run, new_run, resumed_run


@keywords_checked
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
    minutes: float | None = None,
    max_minutes: float | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    optimizer: str | None = None,
    ema_decay: float | None = None,
    save_every: int | None = None,
    snapshots: bool | None = None,
    hold_out: int | None = None,
    width: int | None = None,
    multipliers: Sequence[int] | None = None,
    blocks: int | None = None,
    attention: Sequence[int] | int | None = None,
    dropout: float | None = None,
    flip: bool | None = None,
    timesteps: int | None = None,
    schedule: str | Sequence[float] | None = None,
    predict: str | None = None,
    loss: str | None = None,
    conditional: bool | None = None,
    device: str = "auto",
    threads: int | None = None,
    precision: str | None = None,
    reference: bool = False,
    seed: int | None = None,
    on_step: Callable[[Report], object] | None = None,
) -> Model:
    """Train on anything that `load_data` takes, and return the model with its EMA weights.

    The keywords mirror the flags of train.py. Those left out come from the preset, or from the run
    that is resumed. `schedule` may be the betas themselves. `on_step` gets each step's figures.
    """
    options = {name: value for name, value in locals().items() if value is not None}
    called = time.perf_counter()
    with job() as ranks, ExitStack() as held:
        validate(options)
        require(not (dry_run and (resume or ranks.size > 1)), "--dry-run is for a new run, alone")
        if resume:
            folder = folder_to_resume(resume, out)
            if ranks.rank == 0:
                held.enter_context(locked(folder))
            run = resumed_run(folder / FILE_NAME, data, options)
        else:
            require_unused(out, hint=", or carry on its run with --resume")
            run = new_run(data, options)
        batch = run.plan.recipe.batch_size
        require(batch >= ranks.size, f"--batch-size is below {ranks.size} ranks")
        backend = select_backend(device, threads, precision, reference, ranks)
        require_room(backend, UNet(run.plan.unet), math.ceil(batch / ranks.size), training=True)
        if ranks.size > 1:
            settings = replace(run.header, data=None, data_count=0, data_crc=0), minutes
            files = run.header.data_crc, run.vectors.get("params"), str(out), str(resume)
            require_one_job(ranks, settings=settings, data_or_folders=files)
            nccl = backend.xp is np or import_module("cupy.cuda.nccl").available
            require(nccl, "several GPUs need NCCL: pip install nvidia-nccl-cu13 (or -cu12)")

        end = minutes and called + 60 * minutes - run.header.seconds
        if end:
            plan_for_time(run, backend, end)
        if not resume:
            folder = ranks.everyones(None if ranks.rank else new_folder(out, "runs"))[0]
        say(run.images.data.summary)
        if dry_run:
            rehearse(run, backend, folder)
        state = run.first_state(backend)
        if not dry_run:
            if ranks.rank == 0 and not resume:
                held.enter_context(locked(folder))
            deadline = called + 60 * (max_minutes or math.inf)
            follow(run, backend, state, folder, end, deadline, on_step)
    return Model(run.plan.unet, run.plan.diffusion, state.ema, backend)


def validate(options: dict[str, Any]) -> None:
    """Also puts two options into the form that a plan keeps."""
    require_int("--save-every", options.get("save_every", 1), 1, 10**9)
    require_number("--minutes", options.get("minutes", 1), 0.01, 10**6)
    limit = options.get("max_minutes", 1)
    require(isinstance(limit, Real) and float(limit) > 0, "--max-minutes must be above 0")
    both = "minutes" in options and "max_steps" in options
    require(not both, "give --minutes or --max-steps, not both")
    require(callable(options.get("on_step", print)), "on_step must be a function")
    if "attention" in options:
        options["attention"] = sorted(np.atleast_1d(options["attention"]).tolist())
    if not isinstance(options.get("schedule", ""), str):
        try:
            options["schedule"] = tuple(map(float, options["schedule"]))
        except (TypeError, ValueError) as error:
            raise UserError("schedule must be a name, or one beta for each timestep") from error
        options.setdefault("timesteps", len(options["schedule"]))


def folder_to_resume(resume: PathLike | bool, out: PathLike | None) -> Path:
    named = [Path(path).expanduser() for path in (resume, out) if path and path is not True]
    named = [path.parent if path.name == FILE_NAME else path for path in named]
    places = {path.resolve() for path in named}
    require(len(places) < 2, "--resume carries on in the run's own folder; leave out --out")
    folder = named[0] if named else newest_run()
    require((folder / FILE_NAME).is_file(), f"{folder} holds no {FILE_NAME} to resume from")
    return folder


def describe(run: Run, backend: Backend) -> str:
    unet, recipe, hold_out = run.plan.unet, run.plan.recipe, run.header.hold_out
    held = "measuring on its own held-out split" if hold_out is None else f"{hold_out:,} held out"
    return (
        f"{UNet(unet).layout.size:,} parameters on {len(run.images):,} images of "
        f"{unet.image_size[0]}x{unet.image_size[1]}x{unet.channels} ({held}): "
        f"{recipe.max_steps:,} steps of {recipe.batch_size} on the {backend.name}"
    )


def rehearse(run: Run, backend: Backend, folder: Path) -> None:
    plan, seconds = run.plan, seconds_a_step(run, backend)
    minutes = seconds * plan.recipe.max_steps / 60
    duration = f"{minutes:.1f} minutes" if minutes < 120 else f"{minutes / 60:,.1f} hours"
    memory = network_memory(backend, UNet(plan.unet), plan.recipe.batch_size, training=True)
    text = (
        f"Would train {describe(run, backend)}\n{plan.unet}\n{plan.recipe}\n"
        f"Time: {seconds:.3g} s a step, measured; {duration} in all\n"
        f"Memory: about {(WORKER_BYTES + memory + run.images.data.images.nbytes) / 1e9:.2f} GB\n"
    )
    save_data_picture(folder / "data.png", run.images, plan.diffusion.alpha_bars())
    (folder / "plan.txt").write_text(text)
    print(f"{text}What the model will see: {folder / 'data.png'}")


def follow(
    run: Run, backend: Backend, state: State, folder: Path, end: Any, deadline: float, on_step: Any
) -> None:
    ranks, first = backend.ranks, state.step
    journal = None if ranks.rank else Journal(folder, run, backend, state)
    with deferred_signals() as signals:
        resumed = f", from step {first:,}" if first else ""
        say(f"Training {describe(run, backend)}{resumed}, in {folder}")
        if run.plan.diffusion.class_names:
            say(f"The classes: {listing(run.plan.diffusion.class_names)}")
        last = run.plan.recipe.max_steps
        with journal or nullcontext(), progress_bar("training", last, "step", initial=first) as bar:
            for report in paced(run, backend, state, end):
                if journal:
                    journal.note(report)
                    bar.total = run.plan.recipe.max_steps
                    bar.postfix = f"loss={journal.loss:.4f}" if journal.loss > 0 else None
                    bar.update()
                if on_step:
                    loss, norm = float(report.loss), float(report.grad_norm)
                    on_step(report._replace(loss=loss, grad_norm=norm))
                # All ranks must stop after the same step, whichever of them got the signal.
                votes = ranks.everyones((signals[:1], time.perf_counter() > deadline))
                if any(caught or late for caught, late in votes):
                    signals += [number for caught, _ in votes for number in caught]
                    break
        ranks.everyones("saved")  # a rank that left sooner would have the launcher end the rest
    if journal:
        journal.measure()
        journal.draw("samples.png", side=8, steps=50)
        if (folder / "samples.png").exists():
            say(f"Wrote {folder / 'samples.png'}")
        say(f"To make images: {command_line('sample', '--model', folder)}")
        if first == run.plan.recipe.max_steps:
            say("That run was finished already. To extend it, add a larger --max-steps")
