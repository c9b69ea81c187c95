"""The real kernels under the real launch code."""

from dataclasses import replace
from functools import partial
from itertools import islice, product

import numpy as np
import pytest

import ddpm_np
from ddpm_np.checks.cases import conv_case, layer_case
from ddpm_np.checks.measure import FLOAT32_TOLERANCE, disagreement, random_tensors, run_case
from ddpm_np.checks.steps import CONFIG, STEP_TOLERANCES, largest_difference, run_steps
from ddpm_np.extensions.targets import TARGETS
from ddpm_np.io.settings import Diffusion
from ddpm_np.jobs.check import check_gpu
from ddpm_np.model import Model
from ddpm_np.nn.layers import GroupNorm
from ddpm_np.nn.network import Network
from ddpm_np.ops.cpu import CpuOps
from ddpm_np.ops.device import PRECISIONS, select_ops
from ddpm_np.ops.gpu import launch, loss_scale
from ddpm_np.ops.gpu.fast import FastOps
from ddpm_np.ops.gpu.graphs import Graph
from ddpm_np.ops.gpu.plain import PlainOps
from ddpm_np.ops.reference import Dropout, Geometry, Norm, Ops
from ddpm_np.request import Request
from ddpm_np.rng import Random
from ddpm_np.schedule import SCHEDULES
from ddpm_np.training import Recipe, descend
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

pytestmark = pytest.mark.kernel


def test_the_check_passes_every_operation_whole_steps_and_replay(cupy, capsys):
    passed, printed = ddpm_np.check("gpu"), capsys.readouterr().out
    assert passed, printed
    assert printed.count("graph replay") == len(PRECISIONS)


@pytest.mark.parametrize("size", [(1, 1), (2, 3), (4, 9), (7, 5)])
@pytest.mark.parametrize("geometry", [Geometry(), Geometry(2, 1), Geometry(upsample=True)])
def test_convolutions_of_maps_smaller_than_a_tile_or_odd(cupy, geometry, size):
    case = conv_case("", geometry, (*size, 2, 3), 6)
    assert disagreement(FastOps(cupy, "fp32"), case) < FLOAT32_TOLERANCE


@pytest.mark.parametrize(
    "changes",
    [
        {"image_size": (6, 10), "widths": (6, 9), "groups": 3, "channels": 1},
        {"image_size": (2, 2), "attention_head_dim": 1},
        {"attention_levels": (0, 1), "attention_head_dim": 8, "downsample_padding": 1},
    ],
)
def test_steps_of_awkward_networks_in_uneven_shards(cupy, changes):
    ops, config = FastOps(cupy, "fp32"), replace(CONFIG, **changes)
    ops.shard_images = 2
    error, where = largest_difference(*(run_steps(o, 0, config, batch=5) for o in (ops, Ops())))
    assert error < STEP_TOLERANCES["fp32"] and ops.graphs, where


@pytest.mark.parametrize("channels", [5, 6, 8])
def test_dropout_drops_the_same_values_as_on_the_cpu(cupy, channels):
    def dropped(ops):
        xp, norm = ops.xp, Norm(1, 1e-5, silu=False)
        x, gamma = xp.zeros((5, 3, 4, channels), "float32"), xp.ones(channels, "float32")
        dropout = Dropout(0.4, Random.for_images(xp, 7, range(4))[0:4], label=33)
        return ops.to_host(ops.group_norm(x, gamma, gamma, norm, dropout, False)[0]) == 0

    assert np.array_equal(dropped(FastOps(cupy)), dropped(Ops()))


def test_group_norm_keeps_its_digits_under_a_large_mean(cupy):
    make = partial(GroupNorm, channels=8, norm=Norm(2, 1e-6, False))
    case = layer_case("", make, (16, 16, 2, 8))
    tensors = random_tensors(case, 0)
    tensors["input 0"] += 1000
    found = run_case(FastOps(cupy, "fp32"), case, tensors, np.float32, backward=False)
    expected = run_case(Ops(), case, tensors, np.float64, backward=False)
    np.testing.assert_allclose(found["output"], expected["output"], atol=1e-3)


def test_attention_survives_scores_beyond_float16(cupy):
    qkv = (300 * np.random.default_rng(0).normal(size=(6, 7, 1, 24))).astype("float16")
    found, _ = FastOps(cupy).attention(cupy.asarray(qkv), 1)
    np.testing.assert_allclose(found.get(), Ops().attention(qkv.astype(float), 1)[0], atol=2)


@pytest.mark.parametrize("norm", [0.0, 0.5, 40.0, np.inf, np.nan])
@pytest.mark.parametrize("step", [1, 7, 10**6])
def test_the_fused_optimiser_equals_descend(cupy, norm, step):
    expected = list(np.random.default_rng(0).random((5, 333)))
    vectors = [cupy.asarray(vector, "float32") for vector in expected]
    FastOps(cupy).elementwise(descend, vectors, norm, step, 0.1, 0.9, Recipe(max_norm=0.7))
    descend(expected, norm, step, 0.1, 0.9, Recipe(max_norm=0.7))
    np.testing.assert_allclose([vector.get() for vector in vectors], expected, 1e-5, 1e-6)


def test_an_overflow_skips_the_step_and_lowers_the_scale(cupy):
    ops = FastOps(cupy)
    state, steps = start_training(ops)
    assert all(np.isfinite(float(report.grad_norm)) for report in islice(steps, 3))
    before, scale = state.params.get(), 2**15 * float(ops.loss_scale.scale)
    ops.loss_scale.scale[...] = scale
    assert not np.isfinite(float(next(steps).grad_norm))
    assert np.array_equal(state.params.get(), before) and float(ops.loss_scale.scale) == scale / 2
    assert any(np.isfinite(float(report.grad_norm)) for report in islice(steps, 15))


def test_the_extensions_are_recorded_and_equal_the_cpus(cupy, tmp_path, capsys):
    losses, images = zip(
        *(extensions(tmp_path / name, name) for name in ("gpu", "cpu")), strict=True
    )
    said = capsys.readouterr().err
    assert "on the GPU, float16" in said and "without CUDA graphs" not in said
    np.testing.assert_allclose(*losses, 1e-2)
    assert pixel_difference(*images).max() <= 3


@pytest.mark.parametrize(("schedule", "predict"), list(product(SCHEDULES, TARGETS)))
def test_every_combination_with_guidance(cupy, schedule, predict):
    check_every_combination(FastOps(cupy), schedule, predict)


def test_the_scale_grows_after_a_streak_without_overflow(cupy, monkeypatch):
    monkeypatch.setattr(loss_scale, "PATIENCE", 3)
    ops = FastOps(cupy)
    scales = [float(ops.loss_scale.scale) for _ in islice(start_training(ops)[1], 6)]
    assert [scale / scales[0] for scale in scales] == [1, 1, 2, 2, 2, 4]


@pytest.mark.parametrize("size", [1e-9, 1e6])
def test_the_first_scale_suits_a_loss_of_any_size(cupy, size):
    scaled = FastOps(cupy).to_images_backward(cupy.full((1, 2, 2, 1), size, "float32"))
    assert loss_scale.START / 2 <= float(scaled.max()) <= loss_scale.START


def test_float16_learns_as_well_as_float32(cupy):
    images = np.ascontiguousarray(ddpm_np.load_data(image_size=8).images[:256])
    config = replace(CONFIG, channels=1)

    def losses(ops):
        _, steps = start_training(ops, images, config, batch_size=8, max_steps=150)
        figures = np.array([(float(report.loss), float(report.grad_norm)) for report in steps])
        assert np.isfinite(figures).all()  # no step was skipped
        return figures[:, 0]

    half, full = losses(FastOps(cupy)), losses(CpuOps(1))
    assert full[-50:].mean() < 0.2 * full[0]
    assert half[-50:].mean() == pytest.approx(full[-50:].mean(), rel=0.04)


def test_a_step_is_one_replay_and_never_waits_for_the_host(stand_in):
    ops, device = FastOps(stand_in), stand_in.device
    state, steps = start_training(ops)
    list(islice(steps, 2))
    device.waits, device.replays, device.uploads = 0, 0, []
    list(islice(steps, 3))
    assert (device.waits, device.replays) == (0, 3) and max(device.uploads) < IMAGES[0].nbytes

    model, waits = Model(Network(CONFIG, ops), Diffusion(), state.ema), []
    Request(model, 2, steps=6).generate(range(2), lambda *_: waits.append(device.waits))
    assert (waits, device.replays) == ([0] * 6, 3 + 5)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("fp16", 2e-2)])
def test_runs_checkpoints_and_pictures_agree_with_the_cpu(cupy, tmp_path, precision, tolerance):
    model = train(tmp_path / "gpu", "gpu", precision=precision, max_steps=8)
    train(tmp_path / "cpu", "cpu", max_steps=8)
    assert model.ops.dtype == {"fp32": "float32", "fp16": "float16"}[precision] and model.ops.graphs
    np.testing.assert_allclose(*(logged_losses(tmp_path / r) for r in ("gpu", "cpu")), tolerance)
    for run in ("gpu", "cpu"):
        on_gpu = ddpm_np.load(tmp_path / run, device="gpu", precision=precision)
        on_cpu = ddpm_np.load(tmp_path / run, device="cpu")
        pictures = on_gpu.sample(5, steps=8, batch_size=3), on_cpu.sample(5, steps=8)
        assert pixel_difference(*pictures).mean() < 50 * tolerance


def test_runs_move_between_devices_through_every_job(cupy, tmp_path, capsys):
    np.testing.assert_allclose(
        *(other_jobs(tmp_path / name, name) for name in ("gpu", "cpu")), 2e-2
    )
    said = capsys.readouterr().err
    assert "GPU, float16" in said and "plain CuPy" not in said and "without CUDA graphs" not in said


def test_running_out_of_memory_leads_to_smaller_shards(stand_in):
    expected, device = run_steps(Ops(), batch=32), stand_in.device
    ops = FastOps(stand_in, graphs=False)
    fixed = device.used
    run_steps(ops, batch=32)
    ops.graphs, device.capacity = True, fixed + (device.peak - fixed) * 2 // 3
    assert largest_difference(run_steps(ops, batch=32), expected)[0] < STEP_TOLERANCES["fp16"]
    assert ops.shard_images < 32


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("(dx_hat - taken)", "(dx_hat - via_mean.at[l])"),
        ("(label + 1) * GOLDEN", "label * GOLDEN"),
        ("(dp[row + i] - mean)", "dp[row + i]"),
        ("*ema_rate * (param", "rate1 * (param"),
        ("grad[i] /= *scale", "grad[i] /= 2 * *scale"),
        ("KERNEL softmax(", "KERNEL softmax(oops "),
    ],
)
def test_a_wrong_kernel_leads_to_the_plain_tier(cupy, monkeypatch, capsys, right, wrong):
    source = launch.source
    monkeypatch.setattr(launch, "source", lambda *args: source(*args).replace(right, wrong))
    assert type(select_ops("auto")) is PlainOps
    assert ("failed" if "oops" in wrong else "disagrees") in capsys.readouterr().err


def test_a_replay_of_stale_inputs_is_caught(cupy, monkeypatch, capsys):
    replay = Graph.replay
    monkeypatch.setattr(Graph, "replay", lambda self, args: replay(self, [None] * len(args)))
    assert type(select_ops("gpu")) is PlainOps
    assert check_gpu(cupy, "fp32", seed=0) == 2  # the steps, and the replay
    assert "FAILED" in next(x for x in capsys.readouterr().out.splitlines() if "graph replay" in x)


@pytest.mark.parametrize(
    "options", [{"predict": "v"}, {"predict": "x0"}, {"predict": "mean", "loss": "vlb"}]
)
def test_other_objectives_and_samplers_are_recorded_and_agree(cupy, tmp_path, options):
    options = options | {"lr": 1e-3}  # with no warm-up, the preset's rate magnifies rounding
    model = train(tmp_path / "gpu", "gpu", **options)
    train(tmp_path / "cpu", "cpu", **options)
    np.testing.assert_allclose(*(logged_losses(tmp_path / r) for r in ("gpu", "cpu")), 2e-2)
    on_cpu = ddpm_np.load(tmp_path / "gpu", device="cpu")
    for route in ({"sampler": "ddim", "eta": 0.5}, {"interpolate": IMAGES[:2]}):
        pictures = (each.sample(3, steps=4, **route) for each in (model, on_cpu))
        assert pixel_difference(*pictures).mean() < 1
    assert model.ops.graphs


def test_faint_noise_on_an_image_survives_the_first_convolution(cupy):
    ops, x = FastOps(cupy), np.full((4, 4, 1, 1), 1.0003, np.float32)  # 1 in float16
    weight = np.zeros((3, 3, 1, 4), np.float32)
    weight[1, 1] = 1
    filters = ops.prepare({"w": cupy.asarray(weight)}, {"w": (Geometry(), (4, 4, 1))}, False)["w"]
    maps = ops.to_maps(cupy.asarray(x.transpose(2, 0, 1, 3)))
    y, _ = ops.conv(maps, filters, cupy.full(4, -1, "float32"), None, Geometry())
    np.testing.assert_allclose(y.get(), 3e-4, rtol=0.02)
