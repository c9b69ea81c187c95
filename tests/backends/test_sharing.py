"""Shards, threads and processes, and being a good guest in the program that calls."""

import os
import platform
import signal
import subprocess
import sys
import threading
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from threadpoolctl import threadpool_info

import ddpm_np
from ddpm_np import training
from ddpm_np.backends import guest
from ddpm_np.backends.backend import Backend, load_of
from ddpm_np.backends.cpu import fast_cpu
from ddpm_np.backends.cpu.fast_cpu import CpuBackend
from ddpm_np.backends.threads import in_threads, pulse
from ddpm_np.io.settings import Diffusion
from ddpm_np.nn.config import UNetConfig
from ddpm_np.nn.unet import UNet
from tests.cases import ODD
from tests.helpers import ROOT, TINY, blobs, random_model, random_params
from tests.nn.test_gradients import batch_gradient

X = np.random.default_rng(0).normal(size=(7, 8, 12, 3))


@pytest.fixture(autouse=True)
def share_even_tiny_work(monkeypatch):
    monkeypatch.setattr(fast_cpu, "LEAST_VALUES", 1)


def processes_used(model):
    return model.map(lambda run, x: np.array([os.getpid()]), X).tolist()


def run_script(text, **settings):
    root = os.path.relpath(ROOT) if ROOT.drive == Path.cwd().drive else str(ROOT)
    prelude = "import os, sys, numpy as np, ddpm_np\n"
    Path("script.py").write_text(f"import sys; sys.path.insert(0, {root!r})\n{prelude}{text}")
    line = [sys.executable, "script.py"]
    return subprocess.run(
        line, capture_output=True, text=True, timeout=120, env=os.environ | settings
    )


def test_shards_cover_the_batch_evenly_within_the_limit():
    unet = UNet(ODD)
    for threads, batch in product((1, 2, 5), range(1, 70)):
        backend = CpuBackend(threads)
        backend.shard_values = 12 * load_of(unet)[0]
        shares = backend.shares(unet, batch, training=True)
        assert [i for share in shares for rows in share for i in rows] == list(range(batch))
        sizes = [sum(map(len, share)) for share in shares]
        assert len(shares) == min(threads, batch) and max(sizes) <= min(sizes) + 1
        assert max(len(rows) for share in shares for rows in share) <= 6


def test_little_work_is_not_spread_over_many_threads():
    backend, unet = Backend(64), UNet(ODD)
    backend.least_values = 8 * load_of(unet)[0]
    assert len(backend.shares(unet, 32, training=True)) == 4


def test_only_small_networks_on_several_cores_use_processes():
    assert processes_used(random_model(backend=CpuBackend(2)))[1] != os.getpid()
    assert processes_used(random_model(backend=CpuBackend(1))) == [os.getpid()]
    assert UNet(UNetConfig()).layout.size > fast_cpu.MOST_PARAMETERS


def test_processes_give_the_very_bits_of_threads(monkeypatch):
    params = random_params(UNet(ODD).layout)
    loss, grad, _ = batch_gradient(CpuBackend(3), params)
    np.testing.assert_allclose(grad, batch_gradient(Backend(), params)[1], atol=1e-5)
    monkeypatch.setattr(CpuBackend, "run_shares", Backend.run_shares)
    in_threads = batch_gradient(CpuBackend(3), params)
    assert loss == in_threads[0] and (grad == in_threads[1]).all()


def test_models_that_share_the_workers_keep_their_own_weights():
    diffusion = Diffusion(class_names=("a", "b"))
    *models, plain = (
        random_model(ODD, diffusion, b) for b in (CpuBackend(3), CpuBackend(3), Backend())
    )
    models[1].params = random_params(plain.unet.layout, seed=1)
    for which, count in ((0, 7), (1, 7), (0, 7), (0, 2), (0, 1), (1, 7)):
        arguments, plain.params = (X[:count], 9, np.arange(count) % 2), models[which].params
        np.testing.assert_allclose(
            models[which].predict(*arguments), plain.predict(*arguments), atol=1e-4
        )


def test_a_resumed_run_has_the_same_bits():
    options = TINY | {"threads": 2, "max_steps": 5, "dropout": 0.1, "optimizer": "muon"}
    ddpm_np.train(blobs(9), out="run", max_minutes=1e-9, **options)
    resumed = ddpm_np.train(blobs(9), resume="run", threads=2)
    assert (resumed.params == ddpm_np.train(blobs(9), **options).params).all()


def test_a_change_made_in_memory_is_not_half_applied(monkeypatch):
    params = random_params(UNet(ODD).layout)
    before = batch_gradient(CpuBackend(2), params)[0]
    monkeypatch.setattr(training, "l_simple", lambda eps_theta, eps: (np.ones(len(eps)), eps))
    assert batch_gradient(CpuBackend(2), params)[0] == pytest.approx(1) != before


def test_a_workers_error_or_death_is_reported_and_the_next_call_works():
    model, parent = random_model(backend=CpuBackend(2)), os.getpid()
    with pytest.raises(ZeroDivisionError):
        model.map(lambda run, x: x * (1 / (os.getpid() == parent)), X)
    with pytest.raises(OSError, match="--threads 1"):
        model.map(lambda run, x: x if os.getpid() == parent else os._exit(3), X)
    worker = processes_used(model)[1]
    for name in ("SIGTERM", "SIGINT", "SIGHUP") if os.name == "posix" else ():
        os.kill(worker, getattr(signal, name))
    assert parent != processes_used(model)[1] and os.getpid() == parent


def test_a_script_needs_no_guard_survives_chdir_and_its_workers_die_with_it(tiny_run):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("print('hello')")
    done = run_script(
        f"model = ddpm_np.load({str(tiny_run)!r}, threads=2, device='cpu')\n"
        "print('once', flush=True); os.chdir('site')\n"
        "pids = model.map(lambda run, x: np.array([os.getpid()]), np.ones(999))\n"
        "print(len(set(pids)), 'processes', flush=True); os._exit(9)",
        PYTHONPATH=str(Path("site").absolute()),
    )  # the worker shares stdout, so this returns only once it has gone too
    assert (done.returncode, done.stdout.count("once")) == (9, 1) and "2 processes" in done.stdout


def blas_threads():
    return [info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"]


def test_blas_gets_its_threads_back_even_from_callers_that_overlap():
    first_in, second_in, first_out = (threading.Event() for _ in range(3))
    seen = []

    def second(_):
        second_in.set()
        first_out.wait(30)
        seen.extend(blas_threads())

    before = blas_threads()
    other = threading.Thread(target=lambda: (first_in.wait(30), in_threads(second, [0], 1)))
    other.start()
    in_threads(lambda _: (first_in.set(), second_in.wait(30)), [0], 1)
    first_out.set()
    other.join()
    assert seen == [1] * len(before) and blas_threads() == before


def test_threads_run_together_and_all_stop_when_one_fails():
    meeting = threading.Barrier(3, timeout=30)
    assert in_threads(lambda item: (meeting.wait(), item)[1], "abc", 3) == list("abc")

    def work(item):
        meeting.wait()
        while item != "b":
            pulse(1)
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        in_threads(work, "abc", 3)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
def test_the_program_gets_its_freed_memory_back(tiny_run):
    done = run_script(
        f"ddpm_np.load({str(tiny_run)!r}, device='cpu').sample(1, steps=1)\n"
        "resident = lambda: int(open('/proc/self/statm').read().split()[1]) * 4096\n"
        "before = resident(); arrays = [np.ones(2**20) for _ in range(50)]; del arrays\n"
        "print(resident() - before)"
    )
    assert int(done.stdout) < 70e6  # of 420 MB; glibc itself may keep 64 MiB


def test_accelerate_is_limited_for_the_work_only_and_its_false_warnings_are_silent(monkeypatch):
    modes = [0]
    library = SimpleNamespace(BLASSetThreading=modes.append, BLASGetThreading=lambda: modes[-1])
    monkeypatch.setattr(guest, "LIBRARIES", library)
    with np.errstate(all="raise"):
        assert in_threads(lambda x: (modes[-1], x / 0), [np.float32(1)], 1) == [(1, np.inf)]
    assert modes[-1] == 0
