import os
import signal
import subprocess
import sys
from operator import truediv
from pathlib import Path

import numpy as np
import pytest

import ddpm_np
from ddpm_np import processes
from ddpm_np.checks.cases import TINY
from ddpm_np.io.settings import Diffusion
from ddpm_np.loss import l_simple
from ddpm_np.model import Model
from ddpm_np.nn.config import UNetConfig
from ddpm_np.nn.network import Inputs, Network
from ddpm_np.ops.cpu import CpuOps
from ddpm_np.ops.reference import Ops
from ddpm_np.processes import ProcessNetwork, make_network
from ddpm_np.rng import Random
from ddpm_np.workers import borrowed, idle_workers
from tests.helpers import ROOT, blobs, fitted, random_params
from tests.helpers import TINY as TINY_RUN

DIFFUSION = Diffusion(class_names=("a", "b"))
CONFIG = fitted(TINY, DIFFUSION)
X, EPS = np.random.default_rng(0).normal(size=(2, 7, 8, 12, 3))
INPUTS = Inputs(X, np.arange(7) * 100 + 1, Random.for_images(np, 0, range(7)), np.arange(7) % 3)


@pytest.fixture(autouse=True)
def share_even_tiny_work(monkeypatch):
    monkeypatch.setattr(processes, "LEAST_VALUES", 1)


def test_only_small_networks_on_several_cores_use_processes():
    assert type(make_network(TINY, CpuOps(2))) is ProcessNetwork
    assert type(make_network(TINY, CpuOps(1))) is Network
    assert type(make_network(UNetConfig(), CpuOps(2))) is Network


def test_the_gradient_equals_the_references_even_with_dropout():
    networks = ProcessNetwork(CONFIG, CpuOps(3)), Network(CONFIG, Ops())
    params = random_params(networks[0].layout).astype(np.float64)
    (loss, grad), (whole_loss, whole_grad) = (
        network.gradient(params, INPUTS, lambda output, rows: l_simple(output, EPS[rows]))
        for network in networks
    )
    assert loss == pytest.approx(whole_loss) and len(idle_workers(os.getpid())) >= 2
    np.testing.assert_allclose(grad, whole_grad, atol=1e-10)


def test_models_that_share_the_workers_keep_their_own_weights():
    shared, plain = ProcessNetwork(CONFIG, CpuOps(3)), Network(CONFIG, Ops())
    models = [Model(shared, DIFFUSION, random_params(shared.layout, seed)) for seed in (0, 1)]
    for which, count in ((0, 7), (1, 7), (0, 7), (0, 2), (0, 1), (1, 7)):
        arguments = X[:count], INPUTS.t[:count], INPUTS.labels[:count] % 2
        expected = Model(plain, DIFFUSION, models[which].params).predict(*arguments)
        np.testing.assert_allclose(models[which].predict(*arguments), expected, atol=1e-4)


def test_a_resumed_run_has_the_same_bits():
    options = TINY_RUN | {"threads": 2, "max_steps": 5, "dropout": 0.1}
    ddpm_np.train(blobs(9), out="run", max_minutes=1e-9, **options)
    resumed = ddpm_np.train(blobs(9), resume="run", threads=2)
    assert (resumed.params == ddpm_np.train(blobs(9), **options).params).all()


def test_a_workers_error_or_death_is_reported_and_the_next_call_works():
    with pytest.raises(ZeroDivisionError), borrowed(1) as (worker,):
        worker.start(truediv, 1, 0)
        worker.finish()
    with pytest.raises(OSError, match="--threads 1"), borrowed(1) as (worker,):
        worker.start(os._exit, 3)
        worker.finish()
    with borrowed(1) as (worker,):
        for number in (None, signal.SIGTERM, signal.SIGINT):
            if number:
                worker.process.send_signal(number)
            worker.start(truediv, 1, 2)
            assert worker.finish() == 0.5


def test_a_script_needs_no_guard_and_its_workers_die_with_it():
    Path("script.py").write_text(
        f"import os, sys; sys.path.insert(0, {str(ROOT)!r})\n"
        "from ddpm_np.workers import borrowed\n"
        "print('once', flush=True)\n"
        "with borrowed(1) as (worker,):\n"
        "    worker.start(os.getpid); assert worker.finish() != os.getpid()\n"
        "    worker.start(os.getpid); os.kill(os.getpid(), 9)\n"
    )
    # The worker shares stderr, so this returns only once it has gone too.
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (-9, b"once\n", b"")
