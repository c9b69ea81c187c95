"""The method stands alone, and what is read is what runs."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ddpm_np
from ddpm_np import sampling, training
from ddpm_np.backends.backend import Backend
from ddpm_np.extensions.objectives import LOSSES
from ddpm_np.nn.operations import Ops
from ddpm_np.schedule import SCHEDULES
from tests.helpers import ROOT, TINY, TINY_FLAGS, blobs, command, refusal

PACKAGE = ROOT / "ddpm_np"
ALONE = """
import sys
import numpy as np
from ddpm_np import rng, sampling, schedule, training
from ddpm_np.nn.config import UNetConfig
from ddpm_np.nn.layers import Pass
from ddpm_np.nn.unet import UNet

unet = UNet(UNetConfig((4, 4), 1, (8,), 1, (), 2))
abar = schedule.alpha_bars(schedule.linear_betas(50))
state, recipe = training.State.starting_at(unet.layout.initial(0)), training.Recipe(150, 8, 5e-3, 0)

def gradient(params, batch):
    grad = np.zeros_like(params)
    run = Pass(unet.layout.views(params), unet.layout.views(grad))
    return training.loss_and_gradient(unet, abar, run, batch), grad, np.linalg.norm(grad)

draw = lambda step: training.draw_batch(np.full((1, 4, 4, 1), 0.5), 50, recipe, step)
list(training.train_steps(draw, gradient, state, recipe))
run, random = Pass(unet.layout.views(state.ema)), rng.Random.for_images(0, range(8))
noise = lambda t: random.fork(t).normal(4, 4, 1)
eps_theta = lambda x, t: unet.forward(run, x, np.full(8, t))
*_, x = sampling.ancestral(eps_theta, noise(0), abar, schedule.uniform_times(50, 50), noise)
print(abs(x - 0.5).mean())
"""


def test_the_method_is_short_and_trains_and_samples_with_all_else_deleted():
    ignored = shutil.ignore_patterns("app", "io", "backends", "extensions", "data")
    files = list(Path(shutil.copytree(PACKAGE, "ddpm_np", ignore=ignored)).rglob("*.py"))
    assert sum(len(file.read_text().splitlines()) for file in files) <= 1100
    assert float(subprocess.check_output([sys.executable, "-c", ALONE])) < 0.3


def test_the_commands_run_the_very_functions_of_the_method():
    called = set()
    sys.setprofile(lambda frame, *_: called.add(frame.f_code))
    try:
        run = ddpm_np.train(blobs(4), max_steps=1, **TINY)
    finally:
        sys.setprofile(None)
    names = "draw_batch train_steps loss_and_gradient l_simple descend adam_update ema_update"
    assert {getattr(training, name).__code__ for name in names.split()} <= called
    assert sampling.ancestral.__code__ in called and run.num_parameters


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("silu", lambda self, z: np.maximum(z, 0)),
        ("silu_backward", lambda self, dy, z: dy * (z > 0)),
        ("dropout", lambda self, x, dropout: (x, 1)),
        ("group_mean", lambda self, x, groups: x.mean(axis=(0, 1))),
    ],
)
def test_an_edit_to_an_operation_takes_effect_and_one_line_says_so(monkeypatch, capsys, name, edit):
    monkeypatch.setattr(Ops, name, edit)
    assert type(ddpm_np.select_backend("cpu")) is Backend
    (line,) = capsys.readouterr().err.splitlines()
    assert "plain operations" in line and "disagrees" in line


def test_reference_trains_the_same_model_on_the_plain_operations(capsys):
    for flags in ("--out fast", "--out plain --reference"):
        assert command(f"train --max-steps 4 --device cpu {TINY_FLAGS} {flags}") == 0
        assert ("plain operations" in capsys.readouterr().err) == ("reference" in flags)
    logs = (np.loadtxt(f"{run}/log.csv", delimiter=",", skiprows=1) for run in ("fast", "plain"))
    np.testing.assert_allclose(*(log[:, :4] for log in logs), rtol=1e-3)
    assert command("sample --model fast --steps 2 --reference --device cpu") == 0
    assert "plain operations" in capsys.readouterr().err


def test_a_new_loss_and_schedule_are_one_entry_each_and_sample_without_it(monkeypatch, capsys):
    def l1(tables, eps_theta, eps, x_t, batch):
        return abs(eps_theta - eps).mean(axis=(1, 2, 3)), np.sign(eps_theta - eps) / eps[0].size

    with monkeypatch.context() as edit:
        edit.setitem(LOSSES, "l1", l1)
        edit.setitem(SCHEDULES, "flat", lambda T: np.full(T, 0.3))
        assert command(f"train --out run --max-steps 3 {TINY_FLAGS} --loss l1 --schedule flat") == 0
        expected = ddpm_np.load("run").sample(2)
    assert (ddpm_np.load("run").sample(2) == expected).all()
    assert "--loss must be one of" in refusal(capsys, "train --resume run --max-steps 4")


def test_betas_may_be_given_as_an_array():
    betas = np.linspace(0.01, 0.5, 30)
    ddpm_np.train(blobs(4), out="run", schedule=betas, max_steps=1, **TINY)
    resumed = ddpm_np.train(blobs(4), resume="run", schedule=betas, max_steps=2)
    np.testing.assert_allclose(resumed.abar[1:], np.cumprod(1 - betas))
