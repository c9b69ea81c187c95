"""The plain tier, and the choice of a tier."""

import sys
from itertools import product

import numpy as np
import pytest

import ddpm_np
from ddpm_np.checks.cases import all_cases
from ddpm_np.checks.measure import FLOAT32_TOLERANCE, disagreement
from ddpm_np.checks.steps import largest_difference, run_steps
from ddpm_np.cli.main import main
from ddpm_np.extensions.targets import TARGETS
from ddpm_np.jobs.check import check_gpu
from ddpm_np.ops.cpu import CpuOps
from ddpm_np.ops.device import PLAIN_SWITCH, select_ops
from ddpm_np.ops.gpu.plain import PlainOps
from ddpm_np.ops.reference import Ops
from ddpm_np.schedule import SCHEDULES
from tests.gpu.helpers import (
    IMAGES,
    extensions,
    logged_losses,
    other_jobs,
    pixel_difference,
    start_training,
    train,
)
from tests.helpers import check_every_combination


@pytest.mark.parametrize("case", list(all_cases()), ids=lambda case: case.name)
def test_each_operation_equals_the_reference(cupy, case):
    assert disagreement(PlainOps(cupy), case) < FLOAT32_TOLERANCE


def test_a_run_equals_the_cpus_and_its_checkpoint_loads_there(cupy, tmp_path, monkeypatch):
    monkeypatch.setenv(PLAIN_SWITCH, "1")
    model = train(tmp_path / "gpu", "gpu")
    train(tmp_path / "cpu", "cpu")
    assert type(model.ops) is PlainOps and isinstance(model.params, cupy.ndarray)
    np.testing.assert_allclose(*(logged_losses(tmp_path / run) for run in ("gpu", "cpu")), 1e-3)
    on_cpu = ddpm_np.load(tmp_path / "gpu", device="cpu")
    assert pixel_difference(model.sample(3, steps=5), on_cpu.sample(3, steps=5)).max() <= 1


def test_runs_move_between_devices_through_every_job(cupy, tmp_path, monkeypatch):
    monkeypatch.setenv(PLAIN_SWITCH, "1")
    np.testing.assert_allclose(
        *(other_jobs(tmp_path / name, name) for name in ("gpu", "cpu")), 1e-3
    )


def test_the_extensions_equal_the_cpus(cupy, tmp_path, monkeypatch):
    monkeypatch.setenv(PLAIN_SWITCH, "1")
    losses, images = zip(
        *(extensions(tmp_path / name, name) for name in ("gpu", "cpu")), strict=True
    )
    np.testing.assert_allclose(*losses, 1e-3)
    assert pixel_difference(*images).max() <= 1


@pytest.mark.parametrize(("schedule", "predict"), list(product(SCHEDULES, TARGETS)))
def test_every_combination_with_guidance(cupy, schedule, predict):
    check_every_combination(PlainOps(cupy), schedule, predict)


def test_the_commands_run_and_say_why_the_tier_is_plain(stand_in, tmp_path, capsys):
    np.save(tmp_path / "images.npy", IMAGES)
    run, samples = tmp_path / "run", tmp_path / "samples"
    for command in (
        ["train", "--data", tmp_path / "images.npy", "--max-steps", 2, "--out", run],
        ["sample", "--model", run, "--steps", 2, "--num-samples", 2, "--out", samples],
    ):
        assert main([*map(str, command), "--device", "gpu"]) == 0
        said = capsys.readouterr().err
        assert "has no compiler" in said and "on the GPU, plain CuPy" in said
    assert np.load(samples / "samples.npz")["arr_0"].shape == (2, 8, 8, 3)


def test_data_weights_and_optimiser_stay_on_the_device(stand_in):
    state, steps = start_training(PlainOps(stand_in))
    next(steps)
    stand_in.device.uploads.clear()
    next(steps)
    assert max(stand_in.device.uploads) < IMAGES[0].nbytes
    assert all(isinstance(x, stand_in.ndarray) for x in (state.params, state.ema, state.m, state.v))


def test_running_out_of_memory_leads_to_smaller_shards(stand_in, capsys):
    expected = run_steps(PlainOps(stand_in), batch=64)
    ops = PlainOps(stand_in)
    stand_in.device.capacity = stand_in.device.peak // 2
    assert largest_difference(run_steps(ops, batch=64), expected)[0] < 1e-4
    assert ops.shard_images < 64 and "Out of GPU memory" in capsys.readouterr().err


def test_if_one_image_does_not_fit_the_message_says_so(stand_in):
    state, steps = start_training(PlainOps(stand_in))
    stand_in.device.capacity = stand_in.device.used + state.params.nbytes
    with pytest.raises(ddpm_np.UserError, match="one image at a time does not fit"):
        next(steps)


def test_a_half_done_update_is_not_tried_again(stand_in):
    def update(vectors):
        vectors[0] += 1
        raise MemoryError

    ops, vector = PlainOps(stand_in), stand_in.zeros(1)
    ops.shards(8, 1)
    with pytest.raises(ddpm_np.UserError, match="optimiser does not fit"):
        ops.replayable(ops.elementwise)(update, [vector])
    assert vector.tolist() == [1]


@pytest.fixture(params=["pip install", "nvidia-smi"])
def cure(request, stand_in, monkeypatch):
    """Takes away CuPy, or the driver."""

    def no_driver(*args):
        raise RuntimeError("cudaErrorInsufficientDriver\nand more")

    stand_in.ones = no_driver
    if request.param == "pip install":
        monkeypatch.setitem(sys.modules, "cupy", None)
    return request.param


def test_without_a_gpu_one_line_gives_the_cure(cure, capsys):
    assert isinstance(select_ops("auto"), CpuOps) and not capsys.readouterr().err
    assert isinstance(select_ops("gpu"), CpuOps)
    (line,) = capsys.readouterr().err.splitlines()
    assert "Using NumPy" in line and cure in line


def test_without_a_gpu_the_check_fails(cure, capsys):
    assert main(["check", "--device", "gpu"]) == 1
    assert cure in capsys.readouterr().out


def test_a_fast_tier_that_cannot_be_built_fails_the_check(stand_in, capsys):
    assert check_gpu(stand_in, "fp16", seed=0) == 1
    assert "has no compiler" in capsys.readouterr().out


def test_precision_is_validated_and_means_nothing_on_the_cpu(capsys):
    with pytest.raises(ddpm_np.UserError, match="--precision"):
        select_ops("cpu", precision="bf16")
    select_ops("cpu", precision="fp16")
    assert "for a GPU" in capsys.readouterr().err


def test_nan_is_the_largest_difference():
    expected = run_steps(Ops())
    assert largest_difference(expected | {"the loss": np.nan}, expected) == (np.inf, "the loss")
