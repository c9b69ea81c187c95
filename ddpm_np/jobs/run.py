"""Keeping a run's folder up to date while it trains, so that nothing is lost."""

import math
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..io.checkpoint import FILE_NAME, VECTORS, Header, save_checkpoint
from ..io.errors import UserError
from ..io.figures import grid
from ..io.outputs import atomic_write
from ..io.plots import save_loss_plot
from ..io.progress import progress_bar
from ..model import Model
from ..nn.network import Network
from ..training import Report, State

MAX_SKIPPED = 20  # overflowing steps in a row that end a run
SAVE_SECONDS = 600  # however slow the steps are, about this much work is at risk at most
MOST_CLASSES_SHOWN = 1024
COLUMNS = b"step,loss,lr,grad_norm,seconds\n"


class Run:
    def __init__(self, folder: Path, header: Header, network: Network, state: State) -> None:
        self.folder, self.header, self.network, self.state = folder, header, network, state
        self.log_path = folder / "log.csv"
        self.unread: list[tuple[Report, float]] = []
        self.losses: list[float] = []
        self.skipped = 0

    def begin(self) -> None:
        """Take the folder back to the checkpoint's step. From here on, --resume works."""
        rows = self.log_path.read_bytes().splitlines(True) if self.log_path.exists() else []
        rows = [row for row in rows[1:] if row.endswith(b"\n") and row[:1].isdigit()]
        rows = [row for row in rows if int(row.split(b",")[0]) <= self.state.step]
        self.losses = [float(row.split(b",")[1]) for row in rows]
        self.write_checkpoint()
        with atomic_write(self.log_path) as file:
            file.writelines([COLUMNS, *rows])
        final = self.folder / "samples.png"
        if final.exists() and self.state.step < self.header.plan.recipe.max_steps:
            final.replace(self.folder / f"samples_{self.state.step:07}.png")

    def follow(self, reports: Iterator[Report], should_stop: Callable[[], bool]) -> None:
        last_step = self.header.plan.recipe.max_steps
        logged = saved = time.monotonic()
        started = logged - self.header.seconds
        with progress_bar("training", last_step, "step", initial=self.state.step) as bar:
            for report in reports:
                now = time.monotonic()
                self.unread.append((report, now - started))
                if now - logged > 0.5:  # reading a loss makes a GPU wait, so not every step
                    self.log()
                    bar.set_postfix(loss=f"{np.mean(self.losses[-50:]):.4f}", refresh=False)
                    logged = now
                bar.update()
                if should_stop() or report.step == last_step:
                    break
                if report.step % self.header.origin.save_every == 0 or now - saved > SAVE_SECONDS:
                    self.save()
                    saved = now
                    self.draw(f"preview_{report.step:07}.png", side=4, steps=20)
        self.save()

    def log(self) -> None:
        with self.log_path.open("a") as file:
            for (step, loss, lr, norm), seconds in self.unread:
                loss, norm = float(loss), float(norm)
                file.write(f"{step},{loss:.6g},{lr:.6g},{norm:.6g},{seconds:.2f}\n")
                self.losses.append(loss)
                self.header = replace(self.header, step=step, seconds=seconds)
                self.skipped = 0 if math.isfinite(norm) else self.skipped + 1
                if self.skipped >= MAX_SKIPPED:
                    raise self.diverged()
        self.unread.clear()

    def save(self) -> None:
        self.log()
        with self.log_path.open("a") as file:  # the log must never end before the checkpoint
            os.fsync(file.fileno())
        if self.skipped and not math.isfinite(self.losses[-1]):
            raise self.diverged()
        self.write_checkpoint()
        save_loss_plot(self.folder / "loss.png", np.array(self.losses))

    def write_checkpoint(self) -> None:
        vectors = {kind: self.network.ops.to_host(getattr(self.state, kind)) for kind in VECTORS}
        if not all(np.isfinite(vector).all() for vector in vectors.values()):
            raise self.diverged()
        try:
            save_checkpoint(self.folder / FILE_NAME, self.header, self.network.layout, vectors)
        except OSError as error:
            raise UserError(
                f"cannot save in {self.folder} ({error.strerror}); the last checkpoint is whole, "
                "so make room and --resume"
            ) from error

    def diverged(self) -> UserError:
        return UserError(
            f"training diverged by step {self.header.step}, and the last good checkpoint is kept; "
            "start again with a lower --lr or, on a GPU, try --precision fp32"
        )

    def draw(self, name: str, side: int, steps: int) -> None:
        """A grid of samples, cut down where it would take longer than the training so far."""
        plan = self.header.plan
        seen = self.state.step * plan.recipe.batch_size
        side = min(side, max(2, 512 // max(plan.unet.image_size)))
        side = min(side, max(2, math.isqrt(seen // steps)))
        steps = min(steps, max(5, seen // side**2), plan.diffusion.timesteps)
        classes = min(len(plan.diffusion.class_names), MOST_CLASSES_SHOWN) or 1
        count = classes * math.ceil(side**2 / classes)  # the classes take turns
        images = Model(self.network, plan.diffusion, self.state.ema).sample(count, steps=steps)
        with atomic_write(self.folder / name) as file:
            grid(images, period=classes).save(file, "PNG")
