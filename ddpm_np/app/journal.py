"""Keeping a run's folder up to date while it trains, so that nothing is lost.

Only the checkpoint is worth ending a run for. All else is tried, and tried again later.
"""

import math
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from ..io.checkpoint import FILE_NAME, VECTORS, save_checkpoint
from ..io.errors import UserError
from ..io.figures import grid, loss_chart, save_data_picture
from ..io.outputs import Table, atomic_write, command_line
from ..io.progress import say
from ..nn.unet import UNet
from ..training import Report
from . import monitor
from .start import Run

MAX_SKIPPED = 20  # overflowing steps in a row that end a run
SAVING_SHARE = 0.01  # of the run's time
SAVE_SECONDS = 600  # between checkpoints, and between previews, at most
MOST_CLASSES_SHOWN = 1024


class Unsaved(UserError):
    """The state could not be saved, or must not be."""


class Journal:
    def __init__(self, run: Run) -> None:
        self.run, self.folder, self.step = run, run.folder, run.state.step
        self.layout = UNet(run.plan.unet).layout
        self.log = Table(run.folder / "log.csv", "step,loss,lr,grad_norm,seconds", self.step)
        self.measured = Table(run.folder / "held_out.csv", "step,held_out,train", self.step)
        self.unread: list[tuple[Report, float]] = []
        self.said: set[str] = set()
        self.saved_step = self.step if (run.folder / FILE_NAME).exists() else None
        self.count = monitor.measured_count(run)  # fixed, though --minutes changes the length
        self.loss, self.skipped, self.save_due = math.nan, 0, 0.0
        self.logged = self.previewed = time.perf_counter()
        self.started = self.logged - run.plan.seconds

    @contextmanager
    def if_possible(self, name: str) -> Iterator[Path]:
        try:
            yield self.folder / name
        except Exception as error:
            self.say_once(name, f"Skipped {name} for now: {str(error) or type(error).__name__}")

    def say_once(self, topic: str, message: str) -> None:
        if message and topic not in self.said:
            self.said.add(topic)
            say(message)

    def __enter__(self) -> None:
        """Take the folder back to the checkpoint's step. From here on, --resume works."""
        if (step := self.step) < self.run.plan.recipe.max_steps:
            if self.run.was_finished:
                kept = self.folder / f"checkpoint_{step:07}.npz"
                shutil.copy(self.folder / FILE_NAME, kept)
                say(f"The finished run is kept as {kept}")
            if (self.folder / "samples.png").exists():
                with self.if_possible("samples.png") as path:
                    path.replace(self.folder / f"samples_{step:07}.png")
        if self.run.plan.offset_noise:
            say("This run began with offset noise, which narrows its colours; it goes on without")
            self.run.plan.offset_noise = 0.0
        self.save()
        with self.if_possible("data.png") as path:
            save_data_picture(path, self.run.images, self.run.plan.diffusion.alpha_bars())
        self.measure()

    def note(self, report: Report) -> None:
        now, self.step, recipe = time.perf_counter(), report.step, self.run.plan.recipe
        self.unread.append((report, now - self.started))
        if now - self.logged > 0.5 or len(self.unread) > 50:  # reading a loss makes a GPU wait
            self.write_log()
        if report.step == recipe.max_steps:
            return
        if report.step % monitor.steps_between_measurements(self.run) == 0:
            self.measure()
        every = self.run.plan.save_every or min(5000, max(500, recipe.max_steps // 500 * 100))
        preview = report.step % every == 0 or now - self.previewed > SAVE_SECONDS
        if preview or now > self.save_due:
            self.save()
        if preview:
            self.draw(f"preview_{report.step:07}.png", side=4, steps=20)
            if self.run.plan.snapshots:
                with self.if_possible(f"snapshot_{report.step:07}.npz") as path:
                    self.write_weights(path, "ema")

    def write_log(self, sync: bool = False) -> None:
        figures = self.run.backend.xp.array([[r.loss, r.grad_norm] for r, _ in self.unread])
        for (report, seconds), (loss, norm) in zip(self.unread, figures.tolist(), strict=True):
            row = f"{report.step},{loss:.6g},{report.lr:.6g},{norm:.6g},{seconds:.2f}\n"
            self.log.rows.append(row)
            self.run.plan.step, self.run.plan.seconds = report.step, seconds
            self.skipped = 0 if math.isfinite(norm) else self.skipped + 1
            self.loss = 0.98 * self.loss + 0.02 * loss if math.isfinite(self.loss) else loss
        self.unread, self.logged = [], time.perf_counter()
        with self.if_possible("log.csv"):
            self.log.write(sync)
        if self.skipped >= MAX_SKIPPED:
            raise self.diverged()

    def write_weights(self, path: Path, *kinds: str) -> None:
        vectors = {kind: self.run.backend.to_host(getattr(self.run.state, kind)) for kind in kinds}
        if not all(-1e9 < vector.min() <= vector.max() < 1e9 for vector in vectors.values()):
            raise self.diverged()
        save_checkpoint(path, self.run.plan, self.layout, vectors)

    def save(self, last: bool = False) -> None:
        """A checkpoint that another program holds can wait, unless it is the last."""
        self.write_log(sync=True)  # so that the log does not end before the checkpoint
        if self.skipped and not math.isfinite(self.loss):  # these weights may be the cause
            if last:
                raise self.diverged()
            return
        started = time.perf_counter()
        try:
            self.write_weights(self.folder / FILE_NAME, *VECTORS)
            self.saved_step = self.step
        except OSError as error:
            if last or self.saved_step is None or not isinstance(error, PermissionError):
                raise self.saved_elsewhere(error) from error
            self.say_once(FILE_NAME, f"Cannot write {FILE_NAME} ({error.strerror}); will try again")
        taken = time.perf_counter() - started
        self.save_due = started + taken + min(taken / SAVING_SHARE, SAVE_SECONDS)

    def diverged(self) -> Unsaved:
        problem = f"training diverged by step {self.step}, and the last good checkpoint is kept"
        return Unsaved(f"{problem}; start again with a lower --lr or, on a GPU, --precision fp32")

    def saved_elsewhere(self, error: OSError) -> Unsaved:
        problem = f"cannot save in {self.folder} ({error.strerror})"
        if self.saved_step is None:
            return Unsaved(f"{problem}; make room, or give another --out")
        cure = f"step {self.saved_step:,} is kept there, so make room"
        with suppress(OSError):
            spare = Path(tempfile.mkdtemp(prefix="ddpm_np_run_"), FILE_NAME)
            self.write_weights(spare, *VECTORS)
            cure = f"step {self.step:,} is in {spare} instead, so move that there once you can"
        return Unsaved(f"{problem}; {cure}, and: {command_line('train', '--resume', self.folder)}")

    def __exit__(self, kind: Any, *_: Any) -> None:
        """However the steps ended. An update that was cut short cannot be saved."""
        if kind is Unsaved:
            return
        if self.step == self.run.state.step != self.saved_step:
            self.save(last=True)
        if self.saved_step is not None and self.saved_step < self.run.plan.recipe.max_steps:
            how = command_line("train", "--resume", self.folder)
            if self.run.plan.data is None:
                how = f"ddpm_np.train(the_same_data, resume={str(self.folder)!r})"
            say(f"Saved step {self.saved_step:,}. To carry on: {how}")

    def measure(self) -> None:
        with self.if_possible("held_out.csv"):
            if not (self.measured.rows and self.measured.rows[-1].startswith(f"{self.step},")):
                held_out, train = monitor.fixed_losses(self.run, self.count)
                row = f"{self.step},{held_out:.6g},{train:.6g}\n"
                self.measured.rows.append(row.replace("nan", ""))
            self.measured.write()

    def write_picture(self, name: str, picture: Any) -> None:
        with atomic_write(self.folder / name) as file:
            picture.save(file, "PNG")

    def draw(self, name: str, side: int, steps: int) -> None:
        """A grid of samples, cut down where it would take longer than the training so far."""
        plan, seen = self.run.plan, self.step * self.run.plan.recipe.batch_size
        side = max(2, min(side, 512 // max(plan.unet.image_size), math.isqrt(seen // steps)))
        steps = min(steps, max(5, seen // side**2), plan.diffusion.timesteps)
        classes = min(len(plan.diffusion.class_names), MOST_CLASSES_SHOWN) or 1
        with self.if_possible("loss.png"):
            self.write_picture("loss.png", loss_chart(self.log.values(), self.measured.values()))
            verdict = monitor.diagnosis(self.measured.values(), bool(self.run.plan.init))
            self.say_once(verdict[:12], verdict)
        with self.if_possible(name):
            images = self.run.model().sample(classes * math.ceil(side**2 / classes), steps=steps)
            self.write_picture(name, grid(images, period=classes))  # the classes take turns
            images = images[:32]
            nearest, copies = monitor.nearest_images(images, self.run)
            pairs = np.stack([images, nearest], axis=1).reshape(-1, *images.shape[1:])
            self.write_picture("nearest.png", grid(pairs, min(8, len(pairs))))
            if copies > len(images) / 4:
                found = f"{copies} of {len(images)} samples are copies of training images"
                advice = f"(see nearest.png). So {monitor.MEMORISING}"
                self.say_once("copies", f"It is memorising: {found} {advice}")
        self.previewed = time.perf_counter()
