from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import ddpm_np
from ddpm_np.app import monitor
from ddpm_np.app.start import new_run
from ddpm_np.io.figures import round_ticks
from ddpm_np.training import Recipe
from tests.helpers import TINY, blobs, refusal


def measured(run):
    return np.genfromtxt(Path(run, "held_out.csv"), delimiter=",", names=True)


@pytest.mark.parametrize(
    ("count", "asked", "held"),
    [(199, {}, 0), (400, {}, 20), (9, {"hold_out": 3}, 3), (400, {"hold_out": 0}, 0)],
)
def test_held_out_images_are_never_trained_on_whatever_the_seed(count, asked, held):
    run, other = (new_run(blobs(count), asked | {"seed": seed}) for seed in (0, 1))
    assert (len(run.held_out), len(run.images)) == (held, count - held)
    assert not {x.tobytes() for x in run.held_out} & {x.tobytes() for x in run.images[:]}
    assert (run.held_out == other.held_out).all()


def test_a_sources_own_split_is_measured_on():
    np.savez("data.npz", x_train=blobs(300), x_test=blobs(40, seed=1) // 2)
    run = new_run("data.npz", {})
    assert (len(run.images), len(run.held_out)) == (300, 40) and run.held_out.max() < 128


def test_both_losses_are_written_and_snapshots_load(capsys):
    options = {"max_steps": 60, "save_every": 30, "snapshots": True}
    ddpm_np.train(blobs(240), out="run", **TINY, **options)
    rows = measured("run")
    assert rows.dtype.names == ("step", "held_out", "train") and rows["step"][[0, -1]].tolist() == [
        0,
        60,
    ]
    assert rows["held_out"][-1] < rows["held_out"][0] and rows["train"][-1] < rows["train"][0]
    said = capsys.readouterr().err
    assert "12 held out" in said and not any(
        w in said for w in ("Skipped", "memorising", "nothing")
    )
    assert ddpm_np.load("run/snapshot_0000030.npz").sample(1, steps=2).shape == (1, 8, 8, 1)
    assert "EMA weights only" in refusal(capsys, "sample --model run/snapshot_0000030.npz --no-ema")


def test_a_rate_that_learns_nothing_is_named(capsys):
    ddpm_np.train(blobs(64), max_steps=40, lr=1, **TINY)
    assert "learned next to nothing" in (said := capsys.readouterr().err) and "--lr" in said


def test_fine_tuning_a_model_in_memory_is_not_told_that_it_learned_nothing(tiny_run, capsys):
    options = {"init": ddpm_np.load(tiny_run), "out": "run", "lr": 1e-6, "threads": 1}
    ddpm_np.train(blobs(64), max_steps=30, **options)
    ddpm_np.train(blobs(64), max_steps=31, resume=True, **options)
    assert "next to nothing" not in capsys.readouterr().err


def test_a_model_that_memorised_its_images_is_told_so(capsys):
    ddpm_np.train(blobs(2), max_steps=400, optimizer="muon", **TINY)
    assert "samples are copies" in capsys.readouterr().err


def test_a_rising_held_out_loss_is_memorising():
    steps, train = [0, 100, 200, 300], [1, 0.2, 0.1, 0.05]
    assert "step 100" in monitor.diagnosis(np.array([steps, [1, 0.2, 0.21, 0.3], train]), False)
    for held_out in ([1, 0.3, 0.2, 0.201], [np.nan] * 4):
        assert not monitor.diagnosis(np.array([steps, held_out, train]), False)


def test_copies_are_found_among_duplicates_and_mirror_images():
    images, fresh = np.random.default_rng(0).integers(256, size=(2, 20, 8, 8, 3), dtype=np.uint8)
    run = SimpleNamespace(
        images=np.concatenate([images, images]), plan=SimpleNamespace(recipe=Recipe())
    )
    copies = np.stack([images[3], images[7, :, ::-1]])
    nearest, count = monitor.nearest_images(np.concatenate([copies ^ 3, fresh]), run)
    assert count == 2 and (nearest[:2] == copies).all()


def test_ticks_are_round():
    assert round_ticks(0, 5800) == pytest.approx(range(0, 6001, 1000))
    assert round_ticks(0.052, 0.093) == pytest.approx([0.05, 0.06, 0.07, 0.08, 0.09, 0.1])
    assert round_ticks(3, 3)[0] == 3 and round_ticks(0, 0)[-1] > 0
