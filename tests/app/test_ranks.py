import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ddpm_np
from ddpm_np.app.launcher import world
from ddpm_np.io.checkpoint import load_checkpoint
from tests.helpers import ROOT, TINY_FLAGS, blobs, command, logged_steps, refusal, wait_until

FLAGS = f"--data data.npy {TINY_FLAGS} --batch-size 7 --dropout 0.1 --device cpu"


@pytest.fixture(autouse=True)
def data(in_empty_folder):
    np.save("data.npy", blobs(20))


@pytest.fixture
def mpiexec():
    jobs = []

    def start(ranks, script, flags=""):
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        line = ["mpiexec", "-n", str(ranks), sys.executable, ROOT / script, *shlex.split(flags)]
        settings = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)}
        pipes = {
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
            "stdin": subprocess.DEVNULL,
        }
        jobs.append(subprocess.Popen(line, env=settings, text=True, **pipes))
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()


def ending(job):
    output, _ = job.communicate(timeout=120)
    return job.returncode, output


def rank_processes():
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if (process / "cwd").resolve() == Path.cwd() and b"PMI_RANK" in (
                process / "environ"
            ).read_bytes():
                found.append(int(process.name))
        except OSError:
            continue
    return sorted(found)


def assert_like_one_process(run, steps):
    assert command(f"train --out alone --max-steps {steps} {FLAGS}") == 0
    logs = [np.loadtxt(f"{name}/log.csv", delimiter=",", skiprows=1) for name in (run, "alone")]
    np.testing.assert_allclose(logs[0][:, :4], logs[1][:, :4], rtol=1e-3)
    x = np.random.default_rng(0).normal(size=(2, 8, 8, 1))
    outputs = [ddpm_np.load(name, device="cpu").predict(x, 9) for name in (run, "alone")]
    np.testing.assert_allclose(*outputs, atol=1e-3)


@pytest.mark.mpi
def test_ranks_train_like_one_process_and_resume_with_another_count(mpiexec):
    status, output = ending(mpiexec(3, "train.py", f"--max-steps 12 --max-minutes 1e-9 {FLAGS}"))
    assert status == 0 and output.count("Training") == 1 and "3 ranks" in output
    (run,) = Path("runs").iterdir()
    assert ending(mpiexec(2, "train.py", "--resume"))[0] == 0
    assert_like_one_process(run, 12)


@pytest.mark.mpi
def test_sampling_is_divided_over_the_ranks(mpiexec, tiny_run):
    flags = f"--model '{tiny_run}' --num-samples 7 --batch-size 2 --steps 5 --trajectory --out out"
    assert ending(mpiexec(3, "sample.py", flags))[0] == 0
    alone = ddpm_np.load(tiny_run).sample(7, steps=5)
    assert abs(np.load("out/samples.npz")["arr_0"].astype(int) - alone).max() <= 1
    assert len(os.listdir("out/images")) == 7


@pytest.mark.mpi
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM] if os.name == "posix" else [])
def test_the_job_ends_when_one_rank_does(mpiexec, number):
    job = mpiexec(2, "train.py", f"--out run --max-steps 99999 {FLAGS}")
    wait_until(lambda: logged_steps("run"), job)
    os.kill(rank_processes()[-1], number)
    assert ending(job)[0] != 0
    step = load_checkpoint(Path("run/checkpoint.npz"))[0].step
    assert number == signal.SIGKILL or step == len(logged_steps("run")) > 0


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--data nowhere", "nowhere"), ("--batch-size 1", "2 ranks"), ("--lr 1e30", "diverged")],
)
def test_an_error_ends_the_job_with_one_message(mpiexec, flags, cause):
    status, output = ending(mpiexec(2, "train.py", f"{FLAGS} {flags}"))
    assert status == 2 and output.count("error: ") == 1 and cause in output


@pytest.mark.mpi
def test_ranks_share_the_cores(mpiexec):
    Path("share.py").write_text(
        "import ddpm_np\nfrom ddpm_np.app.launcher import world\n"
        "print(ddpm_np.select_backend('cpu', ranks=world()).threads)"
    )
    share = max(1, len(os.sched_getaffinity(0)) // 2)
    assert ending(mpiexec(2, Path("share.py").absolute()))[1].replace("\n", "") == f"{share}{share}"


def test_under_a_launcher_without_mpi4py(monkeypatch, capsys):
    monkeypatch.setenv("PMI_SIZE", "2")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    world.cache_clear()
    assert "pip install mpi4py" in refusal(capsys, "train")
    assert not Path("runs").exists()


@pytest.mark.mpi
@pytest.mark.parametrize("call", ["lr=1e-3 * (1 + rank)", "out=f'run{rank}'"])
def test_different_calls_are_not_summed(mpiexec, call):
    Path("sweep.py").write_text(
        "import ddpm_np\nfrom mpi4py import MPI\nrank = MPI.COMM_WORLD.rank\n"
        f"ddpm_np.train('data.npy', max_steps=2, device='cpu', {call})"
    )
    status, output = ending(mpiexec(2, Path("sweep.py").absolute()))
    assert status == 2 and "the ranks share one job" in output and not list(Path().glob("run*"))


@pytest.mark.parametrize(
    ("settings", "status", "lines"),
    [
        ("SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_NTASKS=4 SLURM_PROCID=0", 2, 1),
        ("SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_NTASKS=4 SLURM_PROCID=3", 2, 0),
        ("SLURM_NTASKS=4 SLURM_PROCID=0", 0, None),
        ("SLURM_STEP_NUM_TASKS=1 SLURM_NTASKS=4 PMIX_RANK=0", 0, None),
        ("SLURM_STEP_NUM_TASKS=4 SLURM_PTY_PORT=9 SLURM_TASK_PID=1 PMI_SIZE=4", 0, None),
    ],
    ids=["srun without PMI", "its other tasks", "sbatch", "srun -n1", "srun --pty bash"],
)
def test_under_slurm(monkeypatch, capsys, settings, status, lines):
    for setting in settings.split():
        monkeypatch.setenv(*setting.split("="))
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    world.cache_clear()
    assert command(f"train --max-steps 1 {FLAGS}") == status
    assert Path("runs").exists() == (status == 0)
    assert lines is None or capsys.readouterr().err.count("--mpi=pmix") == lines
