"""A training run: from the user's options to a run folder."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np

from ..io.errors import require
from ..io.figures import save_data_picture
from ..io.outputs import command_line, locked, new_folder, require_unused
from ..io.progress import progress_bar, say
from ..nn.unet import UNet
from ..training import Report
from .device import select_backend
from .journal import Journal
from .launcher import deferred_signals, job, require_one_job
from .memory import WORKER_BYTES, network_memory, require_room
from .model import Model
from .options import MACHINE, NETWORK, RUN, SEED, TRAINING, only, taking
from .pace import paced, plan_for_time, seconds_a_step
from .request import listing
from .start import Run, folder_to_resume, new_run, resumed_run

OnStep = Callable[[Report], object] | None


@taking(*TRAINING, *RUN, *NETWORK, *MACHINE, SEED)
def train(data: Any = None, *, on_step: OnStep = None, **options: Any) -> Model:
    """Train on anything that `load_data` takes, and return the model with its EMA weights.

    The keywords mirror the flags of train.py. Those left out come from the preset, or from the run
    that is resumed. `schedule` may be the betas themselves. `on_step` gets each step's figures.
    """
    called = time.perf_counter()
    out, resume, dry_run, minutes = map(options.get, ("out", "resume", "dry_run", "minutes"))
    with job() as ranks, ExitStack() as held:
        require(callable(on_step or print), "on_step must be a function")
        require(not (minutes and "max_steps" in options), "give --minutes or --max-steps, not both")
        require(not (dry_run and (resume or ranks.size > 1)), "--dry-run is for a new run, alone")
        if resume:
            folder = folder_to_resume(resume, out)
            held.enter_context(nullcontext() if ranks.rank else locked(folder))
        else:
            require_unused(out, hint=", or carry on its run with --resume")
        run = resumed_run(folder, data, options) if resume else new_run(data, options)
        batch = run.plan.recipe.batch_size
        require(batch >= ranks.size, f"--batch-size is below {ranks.size} ranks")
        run.backend = backend = select_backend(ranks=ranks, **only(MACHINE, options))
        require_room(backend, UNet(run.plan.unet), math.ceil(batch / ranks.size), training=True)
        if ranks.size > 1:
            settings = replace(run.plan, data=None, data_count=0, data_crc=0), minutes
            files = run.plan.data_crc, run.vectors.get("params"), str(out), str(resume)
            require_one_job(ranks, settings=settings, data_or_folders=files)
            nccl = backend.xp is np or import_module("cupy.cuda.nccl").available
            require(nccl, "several GPUs need NCCL: pip install nvidia-nccl-cu13 (or -cu12)")

        if end := minutes and called + 60 * minutes - run.plan.seconds:
            plan_for_time(run, end)
        run.folder = folder if resume else ranks.firsts(lambda: new_folder(out, "runs"))
        say(run.images.data.summary)
        if dry_run:
            rehearse(run)
        run.start()
        if not dry_run:
            held.enter_context(nullcontext() if ranks.rank or resume else locked(run.folder))
            deadline = called + 60 * options.get("max_minutes", math.inf)
            follow(run, paced(run, end), deadline, on_step)
    return run.model()


def describe(run: Run) -> str:
    unet, recipe, hold_out = run.plan.unet, run.plan.recipe, run.plan.hold_out
    held = "measuring on its own held-out split" if hold_out is None else f"{hold_out:,} held out"
    return (
        f"{UNet(unet).layout.size:,} parameters on {len(run.images):,} images of "
        f"{unet.image_size[0]}x{unet.image_size[1]}x{unet.channels} ({held}): "
        f"{recipe.max_steps:,} steps of {recipe.batch_size} on the {run.backend.name}"
    )


def rehearse(run: Run) -> None:
    plan, seconds = run.plan, seconds_a_step(run)
    minutes = seconds * plan.recipe.max_steps / 60
    duration = f"{minutes:.1f} minutes" if minutes < 120 else f"{minutes / 60:,.1f} hours"
    memory = network_memory(run.backend, UNet(plan.unet), plan.recipe.batch_size, training=True)
    text = (
        f"Would train {describe(run)}\n{plan.unet}\n{plan.recipe}\n"
        f"Time: {seconds:.3g} s a step, measured; {duration} in all\n"
        f"Memory: about {(WORKER_BYTES + memory + run.images.data.images.nbytes) / 1e9:.2f} GB\n"
    )
    save_data_picture(run.folder / "data.png", run.images, plan.diffusion.alpha_bars())
    (run.folder / "plan.txt").write_text(text)
    print(f"{text}What the model will see: {run.folder / 'data.png'}")


def follow(run: Run, reports: Iterator[Report], deadline: float, on_step: OnStep) -> None:
    ranks, first, last = run.backend.ranks, run.plan.step, run.plan.recipe.max_steps
    journal = None if ranks.rank else Journal(run)
    with deferred_signals() as signals:
        say(f"Training {describe(run)}{f', from step {first:,}' if first else ''}, in {run.folder}")
        if run.plan.diffusion.class_names:
            say(f"The classes: {listing(run.plan.diffusion.class_names)}")
        with journal or nullcontext(), progress_bar("training", last, "step", initial=first) as bar:
            for report in reports:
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
        if (run.folder / "samples.png").exists():
            say(f"Wrote {run.folder / 'samples.png'}")
        say(f"To make images: {command_line('sample', '--model', run.folder)}")
        if first == last:
            say("That run was finished already. To extend it, add a larger --max-steps")
