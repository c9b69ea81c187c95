"""The cases that the CPU benchmarks time, and our side of each."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ddpm_np import Model, select_backend
from ddpm_np.app.pace import trainer
from ddpm_np.app.presets import make_plan
from ddpm_np.app.start import new_run
from ddpm_np.backends.guest import working
from ddpm_np.io.settings import Plan
from ddpm_np.nn.unet import UNet

Steps = Callable[[int], object]  # takes this many steps


class Case(NamedTuple):
    preset: str
    shape: tuple[int, int, int]
    work: str
    batch: int
    head_size: int | None = None  # with one, attention has many heads, and is on level 1 too
    threads: int | None = None

    def plan(self) -> Plan:
        plan = make_plan(self.preset, self.shape, {"batch_size": self.batch, "max_steps": 10**6})
        heads = {"attention_head_dim": self.head_size, "attention_levels": (1,)}
        return replace(plan, unet=replace(plan.unet, **heads)) if self.head_size else plan

    def images(self) -> np.ndarray:
        return np.random.default_rng(0).integers(256, size=(self.batch, *self.shape), dtype="u1")

    def __str__(self) -> str:
        heads = f", heads of {self.head_size}" if self.head_size else ""
        threads = ", one thread" if self.threads else ""
        network = f"`{self.preset}`{heads}{threads}"
        return f"{network} | {'x'.join(map(str, self.shape))} | {self.work} | {self.batch}"


GREY, COLOUR, WORKS = (28, 28, 1), (32, 32, 3), ("sampling", "training")
HEADLINE = [
    Case("cifar10", COLOUR, "training", 128),
    Case("cifar10", COLOUR, "sampling", 32),
    Case("cifar10", COLOUR, "sampling", 1),
    Case("small", GREY, "training", 20),
    Case("small", GREY, "sampling", 16),
]
WIDE = [
    *(Case("small", GREY, work, batch) for work in WORKS for batch in (1, 3, 17, 256)),
    *(Case("small", shape, work, 17) for shape in ((48, 48, 3), (64, 64, 1)) for work in WORKS),
    *(Case("small", (24, 40, 3), work, 17) for work in WORKS),
    *(Case("small", (256, 256, 3), work, 3) for work in WORKS),
    *(Case("small", COLOUR, work, 17, head_size=8) for work in WORKS),
    *(Case("small", GREY, work, 17, threads=1) for work in WORKS),
    *(Case("cifar10", COLOUR, "training", batch) for batch in (1, 3)),
    *(Case("cifar10", COLOUR, "sampling", batch) for batch in (3, 17)),
    *(Case("cifar10", shape, "sampling", 3) for shape in ((64, 64, 3), (24, 40, 1))),
    *(Case("cifar10", COLOUR, work, 4, head_size=8) for work in WORKS),
    Case("cifar10", COLOUR, "sampling", 3, threads=1),
    Case("lsun256", (256, 256, 3), "sampling", 1),
]


def our_steps(case: Case, threads: int) -> Steps:
    """What train.py and sample.py run, without their files."""
    plan, backend = case.plan(), select_backend("cpu", case.threads or threads)
    if case.work == "sampling":
        model = Model(plan.unet, plan.diffusion, UNet(plan.unet).layout.initial(0), backend)
        return lambda count: model.sample(case.batch, steps=count)
    run = new_run(case.images(), {"hold_out": 0, "image_size": case.shape[:2]})
    run.plan, run.backend = plan, backend
    run.start()
    reports = trainer(run)(run.state, plan.recipe)

    def steps(count: int) -> None:
        with working():
            for _ in range(count):
                next(reports)

    return steps


def seconds(steps: Steps, count: int) -> float:
    """Of one step."""
    time.sleep(0.25)  # the other side's idle threads spin for a while
    start = time.perf_counter()
    steps(count)
    return (time.perf_counter() - start) / count


def count_for(steps: Steps, target: float) -> int:
    """How many steps take about `target` seconds. This also warms them up."""
    first = seconds(steps, 1)
    return 1 if first > 3 * target else max(1, min(1000, round(target / seconds(steps, 1))))
