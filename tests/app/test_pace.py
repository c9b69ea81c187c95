"""--minutes, on a clock that the test drives."""

import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import ddpm_np
from ddpm_np.app import monitor, pace, run
from ddpm_np.app.presets import PRESETS
from ddpm_np.app.start import new_run
from ddpm_np.io.checkpoint import load_checkpoint
from tests.helpers import TINY, blobs


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    for module in (pace, run):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


def plan_of(out):
    return load_checkpoint(Path(out, "checkpoint.npz"))[0]


def stop(report):
    raise KeyboardInterrupt


def test_more_time_buys_a_larger_network_and_batch_unless_they_are_given(clock, monkeypatch):
    monkeypatch.setattr(pace, "seconds_a_step", lambda run: run.plan.unet.widths[0] ** 2 / 1e4)
    for name, options in (
        ("a", {"minutes": 1}),
        ("b", {"minutes": 120}),
        ("c", {"minutes": 120, "width": 8}),
    ):
        with pytest.raises(KeyboardInterrupt):
            ddpm_np.train(blobs(8), out=name, device="cpu", threads=1, on_step=stop, **options)
    short, long, given = map(plan_of, "abc")
    assert short.unet.widths[0] < long.unet.widths[0] and given.unet.widths[0] == 8
    assert short.recipe.batch_size < long.recipe.batch_size and long.recipe.lr < short.recipe.lr
    assert long.recipe.max_steps * long.unet.widths[0] ** 2 / 1e4 == pytest.approx(7200, rel=0.02)


@pytest.mark.parametrize("seconds", [0.25, 1])
def test_it_ends_on_time_with_the_rate_decayed_though_the_machine_changes_speed(
    clock, monkeypatch, seconds
):
    monkeypatch.setattr(pace, "seconds_a_step", lambda *_: 0.5)
    reports = []

    def on_step(report):
        clock.now += seconds
        reports.append(report)

    ddpm_np.train(blobs(8), out="run", minutes=1, on_step=on_step, **TINY)
    assert 51 < clock.now <= 60 and reports[-1].lr < reports[20].lr / 20
    assert [report.step for report in reports] == list(
        range(1, plan_of("run").recipe.max_steps + 1)
    )


def test_fine_tuning_is_planned_for_its_minutes_too(clock, monkeypatch, tiny_run):
    monkeypatch.setattr(pace, "seconds_a_step", lambda *_: 2.0)
    with pytest.raises(KeyboardInterrupt):
        ddpm_np.train(blobs(8), init=tiny_run, out="run", minutes=1, threads=1, on_step=stop)
    assert plan_of("run").recipe.max_steps == 27


@pytest.mark.parametrize("planned", [{"minutes": 1, "width": 4}, {"width": None}])
def test_the_same_call_resumes_whatever_the_first_multiplier(clock, monkeypatch, planned):
    monkeypatch.setattr(pace, "seconds_a_step", lambda *_: 0.5)
    options = TINY | planned | {"multipliers": (2, 2), "out": "run", "on_step": stop}
    for resume in (False, True):
        with pytest.raises(KeyboardInterrupt):
            ddpm_np.train(blobs(8), resume=resume, **options)


def test_minutes_that_are_spent_already_do_not_cut_a_run_short():
    ddpm_np.train(blobs(8), out="run", max_minutes=0.02, on_step=lambda _: time.sleep(0.7), **TINY)
    with pytest.raises(ddpm_np.UserError, match="--minutes is the whole run's"):
        ddpm_np.train(blobs(8), resume="run", minutes=0.01)
    assert plan_of("run").recipe.max_steps == PRESETS["small"].recipe.max_steps


def test_the_same_images_are_measured_though_the_length_changes(clock, monkeypatch):
    counts = set()
    monkeypatch.setattr(pace, "seconds_a_step", lambda *_: 0.5)
    monkeypatch.setattr(monitor, "fixed_losses", lambda run, count: counts.add(count) or (1, 1))

    def on_step(report):
        clock.now += 1

    ddpm_np.train(blobs(8), minutes=1, on_step=on_step, **TINY)
    assert len(counts) == 1


def test_a_planned_batch_has_an_image_for_every_rank(clock, monkeypatch):
    monkeypatch.setattr(pace, "seconds_a_step", lambda *_: 0.5)
    planned, ranks = new_run(blobs(8), {}), SimpleNamespace(size=99, everyones=lambda own: [own])
    planned.backend = SimpleNamespace(ranks=ranks)
    pace.plan_for_time(planned, end=60)
    assert planned.plan.recipe.batch_size == 99


def test_the_bare_run_has_a_fixed_length():
    ddpm_np.train(blobs(8), out="run", max_minutes=1e-9, **TINY)
    assert plan_of("run").recipe.max_steps == 5800
