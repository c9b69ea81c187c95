"""The choice of a device and a tier, and what is said about it."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import ddpm_np
from ddpm_np import training
from ddpm_np.app.device import PLAIN_SWITCH, select_backend
from ddpm_np.backends.agreement import TINY
from ddpm_np.backends.cpu.fast_cpu import CpuBackend
from ddpm_np.backends.gpu import graphs
from ddpm_np.backends.gpu.card import FastGpu, PlainGpu
from ddpm_np.backends.ranks import Ranks
from ddpm_np.nn.operations import Ops
from tests.gpu.helpers import emulated, logged, plant, python, train
from tests.helpers import command

gpu = pytest.mark.gpu
SELECT = "import ddpm_np; print(ddpm_np.select_backend('gpu').name)"


@pytest.fixture(params=["cannot be imported", "nvidia-smi"])
def reason(request, monkeypatch):
    """Takes away CuPy, or the driver."""

    def no_driver():
        raise RuntimeError("cudaErrorInsufficientDriver\nand more")

    cupy = SimpleNamespace(cuda=SimpleNamespace(Device=no_driver))
    monkeypatch.setitem(sys.modules, "cupy", cupy if request.param == "nvidia-smi" else None)
    return request.param


def test_without_a_gpu_one_line_gives_the_reason_and_the_cure(reason, capsys):
    assert isinstance(select_backend("auto"), CpuBackend) and not capsys.readouterr().err
    assert isinstance(select_backend("gpu"), CpuBackend)
    (line,) = capsys.readouterr().err.splitlines()
    assert "Using NumPy" in line and reason in line and 'pip install "cupy-cuda13x' in line


def test_without_a_gpu_the_check_fails(reason, capsys):
    assert command("check --device gpu") == 1
    assert reason in capsys.readouterr().out


def test_precision_is_validated_and_means_nothing_on_the_cpu(capsys):
    with pytest.raises(ddpm_np.UserError, match="--precision"):
        select_backend("cpu", precision="bf16")
    select_backend("cpu", precision="fp16")
    assert "for a GPU" in capsys.readouterr().err


def test_a_rank_picks_its_own_card_before_anything_opens_the_first(monkeypatch):
    calls = []

    def device(number=None):
        calls.append(number)
        return SimpleNamespace(use=lambda: calls.append("use"))  # and then the probe fails

    cuda = SimpleNamespace(Device=device, runtime=SimpleNamespace(getDeviceCount=lambda: 2))
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))

    def allgather(mine):  # the first rank is on another machine
        return [("elsewhere", None) if isinstance(mine, tuple) else mine, mine, mine]

    select_backend(ranks=Ranks(SimpleNamespace(rank=2, size=3, allgather=allgather)))
    assert calls == [1, "use", None]


@gpu
def test_the_fast_tier_is_chosen_unless_the_plain_one_is_asked_for(cupy, monkeypatch):
    assert type(select_backend()) is FastGpu and type(select_backend(reference=True)) is PlainGpu
    monkeypatch.setenv(PLAIN_SWITCH, "1")
    assert type(select_backend()) is PlainGpu


@gpu
@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("(dx_hat - taken)", "(dx_hat - via_mean.at[l])"),
        ("(label + 1) * GOLDEN", "label * GOLDEN"),
        ("(dp[row + i] - mean)", "dp[row + i]"),
        ("ema_rate * (param", "rate1 * (param"),
        ("KERNEL softmax(", "KERNEL softmax(oops "),
    ],
)
def test_a_wrong_kernel_leads_to_the_plain_tier(cupy, monkeypatch, capsys, right, wrong):
    plant(monkeypatch, right, wrong)
    assert type(select_backend()) is PlainGpu
    assert ("failed" if "oops" in wrong else "disagrees") in capsys.readouterr().err


@gpu
def test_a_fast_tier_that_cannot_be_built_fails_the_check(cupy, monkeypatch, capsys):
    monkeypatch.setattr("ddpm_np.app.check.NETWORKS", {"tiny": TINY})
    plant(monkeypatch, "KERNEL softmax(", "KERNEL softmax(oops ")
    assert command("check --device gpu --precision fp16 --threads 1") == 1
    printed = capsys.readouterr().out
    assert "oops" in printed and "1 checks FAILED" in printed


@gpu
def test_a_replay_of_stale_inputs_leads_to_the_plain_tier(cupy, monkeypatch, capsys):
    record, kept = graphs.Replay.record, []

    def stale(*args):
        graph, inputs, output = record(*args)
        kept.append(inputs)
        return graph, [None if x is None else x.copy() for x in inputs], output

    monkeypatch.setattr(graphs.Replay, "record", stale)
    assert type(select_backend()) is PlainGpu and "disagrees" in capsys.readouterr().err


@gpu
@pytest.mark.parametrize("edit", ["silu", "descend"])
def test_an_edit_to_the_method_takes_effect(cupy, monkeypatch, capsys, edit):
    def descend(state, grad, norm, lr, recipe):
        state.params -= lr * grad / norm

    train("before", "cpu")
    if edit == "silu":
        monkeypatch.setattr(Ops, "silu", lambda self, z: 2 * z * self.sigmoid(z))
    else:
        monkeypatch.setattr(training.descend, "__code__", descend.__code__)
    assert type(train("gpu").backend) is PlainGpu
    train("cpu", "cpu")
    said = capsys.readouterr().err
    assert "Using plain CuPy" in said and "Skipped" not in said
    np.testing.assert_allclose(logged("gpu"), logged("cpu"), 1e-4)
    assert not np.allclose(logged("gpu"), logged("before"), 1e-3)


@gpu
def test_an_old_cupy_is_told_once_to_upgrade(cupy, monkeypatch, capsys):
    monkeypatch.setattr(cupy, "__version__", "13.3.0")
    monkeypatch.setitem(sys.modules, "cuda.pathfinder", None)  # which it does not bring
    assert type(select_backend()) is PlainGpu
    assert capsys.readouterr().err.count('pip install "cupy-cuda13x[ctk]>=14"') == 1


@gpu
@emulated
@pytest.mark.parametrize("card", [60, 70])
def test_a_card_that_cuda_13_has_dropped_is_sent_to_cuda_12(card):
    result = python("-c", SELECT, CUDA_ON_CPU_ARCH=card)
    assert result.stdout.startswith("CPU") and f"sm_{card}" in result.stderr
    assert 'uninstall -y cupy-cuda13x && pip install "cupy-cuda12x[ctk]>=14"' in result.stderr


@gpu
@emulated
def test_only_the_first_start_says_that_it_compiles_and_does_so_at_once(tmp_path):
    code = (
        "from ddpm_np.app import device; from tests.gpu.emulator.counters import counters\n"
        "device.say = lambda text: print(counters().modules, text.split()[0]); device.find_cupy()"
    )
    said = [python("-c", code, CUPY_CACHE_DIR=tmp_path / "cache") for _ in range(2)]
    assert [(each.returncode, each.stdout) for each in said] == [(0, "0 Compiling\n"), (0, "")]


@gpu
@emulated
def test_a_start_needs_few_modules():
    code = f"{SELECT}; from tests.gpu.emulator.counters import counters; print(counters().modules)"
    name, modules = python("-c", code).stdout.splitlines()
    assert name == "GPU, float16" and int(modules) <= 85
