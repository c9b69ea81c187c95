import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import ddpm_np
from ddpm_np.checks.cases import TINY
from ddpm_np.io.checkpoint import load_checkpoint
from ddpm_np.ops.reference import Ops
from ddpm_np.ranks import Ranks, world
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
        line = ["mpiexec", "-n", str(ranks), sys.executable, ROOT / script, *flags.split()]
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
    flags = f"--model {tiny_run} --num-samples 7 --batch-size 2 --steps 5 --trajectory --out out"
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
        "from ddpm_np.ranks import world\nprint(world().select_ops('cpu', None, None).workers)"
    )
    share = max(1, len(os.sched_getaffinity(0)) // 2)
    assert ending(mpiexec(2, Path("share.py").absolute()))[1].replace("\n", "") == f"{share}{share}"


def test_under_a_launcher_without_mpi4py(monkeypatch, capsys):
    monkeypatch.setenv("PMI_SIZE", "2")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    world.cache_clear()
    assert "pip install mpi4py" in refusal(capsys, "train")
    assert not Path("runs").exists()


def test_gpus_reduce_in_place_through_nccl_on_the_current_stream(monkeypatch):
    calls = []

    def communicator(*args):
        calls.append(args)
        return SimpleNamespace(allReduce=lambda *args: calls.append(args))

    nccl = SimpleNamespace(
        available=True, NcclCommunicator=communicator, NCCL_FLOAT32=7, NCCL_SUM=0
    )
    monkeypatch.setitem(sys.modules, "cupy.cuda.nccl", nccl)
    cuda = SimpleNamespace(get_current_stream=lambda: SimpleNamespace(ptr=99))
    ranks = Ranks(SimpleNamespace(rank=1, size=2, allgather=lambda mine: ["id of rank 0", mine]))
    network = ranks.training_network(TINY, Ops(SimpleNamespace(cuda=cuda)))
    network.all_reduce(SimpleNamespace(data=SimpleNamespace(ptr=4096), size=10))
    assert calls == [(2, "id of rank 0", 1), (4096, 4096, 10, 7, 0, 99)]
