import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ddpm_np
from ddpm_np.io.checkpoint import VECTORS, load_checkpoint
from tests.helpers import ROOT, TINY, TINY_FLAGS, blobs, command, logged_steps, refusal, wait_until

STEPS = 60
FLAGS = f"--max-steps {STEPS} --save-every 20 --dropout 0.1 --flip --device cpu {TINY_FLAGS}"
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals and limits")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    np.save(folder / "data.npy", blobs(10))
    assert command(f"train --data '{folder}/data.npy' --out '{folder}/run' {FLAGS}") == 0
    return folder / "run"


def first_run(unbroken):
    return f"train --data '{unbroken.parent}/data.npy' --out runs/a {FLAGS}"


def assert_resumes_to_the_same_end(unbroken):
    assert command("train --resume --threads 1 --device cpu") == 0
    ends = [
        load_checkpoint(Path(run, "checkpoint.npz"), *VECTORS)[1] for run in ("runs/a", unbroken)
    ]
    assert all(ends[0][kind].tobytes() == ends[1][kind].tobytes() for kind in VECTORS)
    logs = [
        np.loadtxt(Path(run, "log.csv"), delimiter=",", skiprows=1) for run in ("runs/a", unbroken)
    ]
    assert (logs[0][:, :4] == logs[1][:, :4]).all() and (np.diff(logs[0][:, 4]) >= 0).all()
    assert Path("runs/a/samples.png").read_bytes() == (unbroken / "samples.png").read_bytes()
    last = [Path(run, "held_out.csv").read_text().split()[-1] for run in ("runs/a", unbroken)]
    assert last[0] == last[1] and not list(Path("runs/a").glob("*.partial"))


def run_with_fault(line, function, call, fault):
    """Run a command in a process that meets `fault` at the given call of `function`."""
    program = f"""
import os, signal, sys, numpy, ddpm_np.training as training, ddpm_np.app.journal as run
from ddpm_np.app.main import main
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
run.SAVING_SHARE = 1e-9  # no saves by the clock
real, calls = {function}, []
def faulty(*args, **options):
    calls.append(1)
    if len(calls) == {call}:
        {fault}
    return real(*args, **options)
{function} = faulty
sys.exit(main({shlex.split(line)}))"""
    prelude = f"import sys; sys.path.insert(0, {str(ROOT)!r})"
    return subprocess.run([sys.executable, "-c", prelude + program], capture_output=True, text=True)


@posix_only
@pytest.mark.parametrize(
    ("function", "call"),
    [
        ("training.learning_rate", 2),  # before any periodic save
        ("numpy.lib.format.write_array", 1200),  # in the middle of writing a later checkpoint
        ("run.grid", 5),  # after the last checkpoint, before samples.png
    ],
)
def test_after_kill_9_resume_ends_with_the_same_bits(unbroken, function, call):
    killed = run_with_fault(first_run(unbroken), function, call, "os.kill(os.getpid(), 9)")
    assert killed.returncode == -9
    assert Path("runs/a/checkpoint.npz.partial").exists() == ("write" in function)
    with Path("runs/a/log.csv").open("a") as log:
        log.write("1")  # a row that was cut short
    assert_resumes_to_the_same_end(unbroken)


@posix_only
@pytest.mark.parametrize("number", [2, 15, 1], ids=["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_saves_the_step_and_exits(unbroken, number):
    fault = f"os.kill(os.getpid(), {int(number)})"
    stopped = run_with_fault(first_run(unbroken), "training.learning_rate", 27, fault)
    assert stopped.returncode == 128 + number and "Traceback" not in stopped.stderr
    assert "Saved step 27" in stopped.stderr and len(logged_steps("runs/a")) == 27
    assert_resumes_to_the_same_end(unbroken)


@posix_only
def test_a_full_disk_leaves_the_last_checkpoint(unbroken):
    fault = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (99999, 99999))"
    full = run_with_fault(first_run(unbroken), "training.learning_rate", 30, fault)
    assert full.returncode == 2 and "make room" in full.stderr and "--resume runs/a" in full.stderr
    assert load_checkpoint(Path("runs/a/checkpoint.npz"))[0].step == 20
    assert_resumes_to_the_same_end(unbroken)


def test_max_minutes_stops_cleanly(unbroken):
    assert command(f"{first_run(unbroken)} --max-minutes 1e-9") == 0
    assert logged_steps("runs/a") == ["1"] and Path("runs/a/samples.png").exists()
    assert_resumes_to_the_same_end(unbroken)


def test_a_slow_run_is_saved_by_the_clock(monkeypatch):
    monkeypatch.setattr("ddpm_np.app.journal.SAVE_SECONDS", 0)
    ddpm_np.train(blobs(4), out="run", max_steps=3, **TINY)
    assert len(list(Path("run").glob("preview_*.png"))) == 2


def test_a_finished_run_can_be_extended_with_the_same_flags(unbroken):
    shutil.copytree(unbroken, "runs/a")
    assert command(f"{first_run(unbroken)} --resume --max-steps 70") == 0
    assert logged_steps("runs/a") == [str(step) for step in range(1, 71)]
    assert (
        Path("runs/a/samples_0000060.png").read_bytes() == (unbroken / "samples.png").read_bytes()
    )
    assert (
        ddpm_np.load("runs/a/checkpoint_0000060.npz").params == ddpm_np.load(unbroken).params
    ).all()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--lr 0.5", "--lr 0.5 conflicts"),
        ("--batch-size 5", "the run's 4"),
        ("--width 16", "--width"),
        ("--multipliers 1,2,2", "--multipliers"),
        ("--attention 4", "--attention"),
        ("--image-size 16", "--image-size"),
        ("--no-flip", "--flip"),
        ("--seed 1", "--seed"),
        ("--preset cifar10", "--preset"),
        ("--schedule linear", "--schedule"),
        ("--init other", "--init"),
        ("--max-steps 59", "from 60"),
        ("--out elsewhere", "--out"),
        ("--data fewer.npy", "had 10 images and there are now 9"),
        ("--data other.npy", "other pixels"),
    ],
)
def test_a_conflict_is_named_and_changes_nothing(unbroken, capsys, flags, cause):
    np.save("fewer.npy", blobs(9))
    np.save("other.npy", blobs(10, seed=1))
    before = {path: path.read_bytes() for path in unbroken.iterdir()}
    assert cause in refusal(capsys, f"train --resume '{unbroken}' {flags}")
    assert before == {path: path.read_bytes() for path in unbroken.iterdir()}


def test_data_from_python_must_be_given_again(tiny_run):
    shutil.copytree(tiny_run, "run")
    with pytest.raises(ddpm_np.UserError, match="came from Python"):
        ddpm_np.train(resume="run", max_steps=41)
    ddpm_np.train(blobs(64), resume="run", max_steps=41)
    assert len(logged_steps("run")) == 41


def test_two_processes_cannot_write_one_run(capsys):
    line = [sys.executable, ROOT / "train.py", *f"--out run --max-steps 99999 {TINY_FLAGS}".split()]
    with subprocess.Popen(line, stderr=subprocess.PIPE) as first:
        try:
            wait_until(Path("run/checkpoint.npz").exists, first)
            assert "another process" in refusal(capsys, "train --resume run")
            assert "already exists" in refusal(capsys, "train --out run")
        finally:
            first.kill()
