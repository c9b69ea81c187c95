"""However a run ends, it saves first; and only the checkpoint is worth ending it for."""

import errno
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ddpm_np
from ddpm_np.app import journal
from ddpm_np.io.checkpoint import load_checkpoint
from ddpm_np.io.figures import save_data_picture
from tests.helpers import ROOT, TINY, TINY_FLAGS, blobs, command, logged_steps, refusal

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals and shells")


def saved_step(run="run"):
    return load_checkpoint(Path(run, "checkpoint.npz"))[0].step


def train(at=None, **options):
    """`at` has something to do after certain steps."""
    options = TINY | {"max_steps": 12, "out": "run"} | options
    return ddpm_np.train(blobs(8), on_step=lambda r: (at or {}).get(r.step, int)(), **options)


def test_any_exception_saves_the_step_and_says_how_to_go_on(capsys):
    with pytest.raises(ZeroDivisionError):
        train({7: lambda: 1 / 0})
    assert saved_step() == 7 and "resume='run'" in capsys.readouterr().err
    resumed = ddpm_np.train(blobs(8), resume="run", threads=1)
    assert (resumed.params == train(out="whole").params).all()


def test_an_update_that_was_cut_short_is_not_saved(monkeypatch):
    monkeypatch.setattr(journal, "SAVING_SHARE", 1e-9)
    with pytest.raises(ZeroDivisionError):
        train({3: lambda: monkeypatch.setattr("ddpm_np.training.ema_update", lambda *_: 1 / 0)})
    assert saved_step() == 0


@posix_only  # Windows will not move a folder that has an open file
def test_a_run_whose_folder_is_moved_goes_on_whole():
    train({5: lambda: shutil.move("run", "moved")})
    assert saved_step() == 12 and len(logged_steps("run")) == 12


@pytest.mark.parametrize("name", ["log.csv", "checkpoint.npz", "loss.png", "held_out.csv"])
def test_a_file_that_another_program_holds_is_written_later(monkeypatch, name):
    held, really_open, really_replace = [], Path.open, Path.replace

    def refuse(path):
        if Path(path).name in held:
            raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(Path, "open", lambda p, *a, **k: refuse(p) or really_open(p, *a, **k))
    monkeypatch.setattr(Path, "replace", lambda p, to: refuse(to) or really_replace(p, to))
    train({2: lambda: held.append(name), 9: held.clear}, save_every=2)
    assert saved_step() == 12 and logged_steps("run") == [str(n) for n in range(1, 13)]
    assert Path("run", name).exists()


def test_a_last_checkpoint_that_cannot_be_written_goes_elsewhere(monkeypatch):
    def block():
        Path("run/checkpoint.npz.partial").mkdir()

    monkeypatch.setattr("tempfile.tempdir", os.getcwd())
    with pytest.raises(ddpm_np.UserError, match="step 12 is in"):
        train({11: block})
    assert saved_step(*Path().glob("ddpm_np_run_*")) == 12


def test_a_new_run_on_a_full_disk_claims_no_checkpoint(monkeypatch, capsys):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(np, "savez", full)
    assert command(f"train {TINY_FLAGS}") == 2
    said = capsys.readouterr().err
    assert "No space left" in said and "--resume" not in said and "kept" not in said


def test_it_saves_by_the_clock_as_often_as_a_share_of_the_time_pays_for(monkeypatch):
    seen = []
    for share in (1e-9, 1e9):
        monkeypatch.setattr(journal, "SAVING_SHARE", share)
        train({6: lambda out=str(share): seen.append(saved_step(out))}, out=str(share))
    assert seen == [0, 6]


@posix_only
def test_a_file_system_without_locks_trains(monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", no_locks)
    train()
    assert saved_step() == 12


@posix_only
def test_under_nohup_a_hangup_is_ignored():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        train({3: lambda: os.kill(os.getpid(), signal.SIGHUP)})
    finally:
        signal.signal(signal.SIGHUP, before)
    assert saved_step() == 12


@posix_only
@pytest.mark.parametrize("stderr", ["2>&-", "2>/dev/full", "2>&1 | true"])
def test_a_run_goes_on_without_its_stderr(stderr):
    if "full" in stderr and not Path("/dev/full").exists():
        pytest.skip("there is no /dev/full")
    line = shlex.join([sys.executable, str(ROOT / "train.py")])
    line = f"set -o pipefail; {line} --out run --max-steps 4 {TINY_FLAGS} {stderr}"
    assert subprocess.run(["bash", "-c", line]).returncode == 0
    assert saved_step() == 4 and Path("run/samples.png").exists()


def test_printed_commands_can_be_pasted(capsys):
    assert command(f"train --out 'my run (1)' --max-steps 3 --max-minutes 1e-9 {TINY_FLAGS}") == 0
    said = capsys.readouterr().err
    for words in ("To carry on: ", "To make images: "):
        line = said.partition(words)[2].splitlines()[0]
        done = subprocess.run(line, shell=True, capture_output=True, text=True, check=True)
    assert saved_step("my run (1)") == 3 and "--seed 1" in done.stderr


def test_a_run_whose_data_reads_differently_names_init(capsys):
    for split, seed in (("a", 0), ("b", 1)):
        Path("data", split).mkdir(parents=True)
        for i, image in enumerate(blobs(4, seed)):
            Image.fromarray(image[..., 0]).save(f"data/{split}/{i}.png")
    ddpm_np.train("data", out="run", max_steps=2, **TINY)
    os.rename("data/a", "data/train"), os.rename("data/b", "data/test")
    message = refusal(capsys, "train --resume run --max-steps 3")
    assert "had 8 images and there are now 4" in message and "--init run" in message


def test_an_awkward_size_becomes_the_nearest_and_blank_data_is_refused(capsys):
    options = TINY | {"multipliers": None, "max_steps": 1}
    assert ddpm_np.train(blobs(4, size=(25, 25)), **options).image_shape == (24, 24, 1)
    assert "nearest size" in capsys.readouterr().err
    with pytest.raises(ddpm_np.UserError, match="blank"):
        ddpm_np.train(blobs(4) // 20, **options)


def test_pictures_of_large_images_stay_small():
    noise = np.random.default_rng(0).integers(256, size=(2, 400, 400, 3), dtype=np.uint8)
    save_data_picture(Path("data.png"), noise, np.linspace(1, 0, 11))
    assert Path("data.png").stat().st_size < 4e6


def test_too_many_classes_are_counted_truly():
    data = ddpm_np.Dataset(np.resize(blobs(4), (65_537, 8, 8, 1)), np.arange(65_537))
    with pytest.raises(ddpm_np.UserError, match="to 65536, not 65537"):
        ddpm_np.train(data, conditional=True, **TINY)


def test_one_bad_step_before_a_save_does_not_end_the_run(monkeypatch):
    monkeypatch.setattr(journal, "SAVING_SHARE", 1e9)
    with pytest.MonkeyPatch.context() as spoil:

        def nan(eps_theta, eps):
            spoil.undo()
            return np.full(len(eps), np.nan), np.nan * eps

        train({4: lambda: spoil.setattr("ddpm_np.training.l_simple", nan)})
    assert saved_step() == 12 and Path("run/log.csv").read_text().count("nan") == 2
