"""Whatever a user can ask for gives on the GPU what it gives on the CPU."""

import time
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import ddpm_np
from ddpm_np.backends.agreement import TINY
from ddpm_np.extensions.targets import TARGETS
from ddpm_np.schedule import SCHEDULES
from tests.gpu.helpers import IMAGES, TIERS, backend_for, logged, on_gpu, pixel_difference, train
from tests.helpers import TINY_FLAGS, check_every_combination, command, random_model, random_params

pytestmark = on_gpu
NAMES = {"plain": "GPU, plain CuPy", "fp32": "GPU, float32", "fp16": "GPU, float16"}
TOLERANCES = {"plain": 1e-3, "fp32": 1e-3, "fp16": 2e-2}  # of losses, after a few updates
LEVELS = {"plain": 1, "fp32": 1, "fp16": 3}  # of any pixel
two_tiers = pytest.mark.parametrize("tier", ["plain", "fp16"])


def train_on_both(tier, **options):
    """The GPU's model, and its checkpoint on the CPU."""
    model = train("gpu", **TIERS[tier], **options)
    train("cpu", "cpu", **options)
    assert model.backend.name == NAMES[tier]
    for table in (("log.csv", "loss"), ("log.csv", "grad_norm"), ("held_out.csv", "train")):
        found, expected = logged("gpu", *table), logged("cpu", *table)
        np.testing.assert_allclose(found, expected, TOLERANCES[tier], equal_nan=False)
    return model, ddpm_np.load("gpu", device="cpu", threads=1)


def assert_same_images(models, tier, **request):
    found, expected = (model.sample(3, **{"steps": 4} | request) for model in models)
    assert pixel_difference(found, expected).max() <= LEVELS[tier], request


@pytest.mark.parametrize("tier", TIERS)
def test_runs_previews_and_checkpoints(cupy, tier):
    models = train_on_both(tier, max_steps=8, save_every=3)
    assert isinstance(models[0].params, cupy.ndarray) and Path("gpu/preview_0000006.png").exists()
    assert_same_images(models, tier, steps=8, batch_size=2)
    loaded = ddpm_np.load("cpu", device="gpu", **TIERS[tier]), ddpm_np.load("cpu", device="cpu")
    assert_same_images(loaded, tier)


@two_tiers
@pytest.mark.parametrize(
    "options",
    [
        {"predict": "v"},
        {"predict": "x0"},
        {"loss": "vlb"},
        {"predict": "mean", "loss": "vlb"},
        {"optimizer": "muon"},
    ],
    ids=lambda options: "-".join(options.values()),
)
def test_other_objectives_and_muon(tier, options):
    assert_same_images(train_on_both(tier, **options), tier, sampler="ddim", eta=0.5)


@two_tiers
def test_classes_a_learned_variance_and_every_use_of_an_image(tier):
    data = ddpm_np.Dataset(IMAGES, np.arange(12) % 2)
    models = train_on_both(tier, data=data, conditional=True, loss="hybrid", predict="v")
    for request in (
        {},
        {"guidance": 3, "sampler": "dpm++"},
        {"inpaint": IMAGES[0], "mask": np.eye(8), "resample": 2},
        {"upscale": IMAGES[0, :3, :3], "class_": 1},
        {"interpolate": IMAGES[:2]},
        {"edit": IMAGES[0], "strength": 0.3},
        {"noise": np.random.default_rng(0).normal(size=(3, 8, 8, 3))},
    ):
        assert_same_images(models, tier, **request)
    found, expected = (model.invert(IMAGES[:3], steps=4) for model in models)
    np.testing.assert_allclose(found, expected, atol=TOLERANCES[tier] * abs(expected).max())


@pytest.mark.parametrize(("schedule", "predict"), list(product(SCHEDULES, TARGETS)))
def test_every_sampler_with_guidance(cupy, schedule, predict):
    """The network is a formula, so the tiers do not differ."""
    check_every_combination(backend_for(cupy, "plain"), schedule, predict)


@two_tiers
def test_runs_move_between_devices_through_every_job(tier):
    def jobs(first, device):
        on, run = {"device": device, "threads": 1} | TIERS[tier], f"{device}/run"
        train(run, first, loss="hybrid", timesteps=20, max_steps=2)
        ddpm_np.train(IMAGES, resume=run, max_steps=6, **on)
        bound = ddpm_np.evaluate(run, IMAGES[:2], out=f"{device}/bound", exact=True, **on)
        ddpm_np.sample(run, out=f"{device}/film", num_samples=2, steps=3, trajectory=True, **on)
        ddpm_np.train(IMAGES, init=run, out=f"{device}/plan", dry_run=True, batch_size=2, **on)
        return [*logged(run), bound["bits_per_dim"]]

    np.testing.assert_allclose(jobs("cpu", "gpu"), jobs("gpu", "cpu"), TOLERANCES[tier])


@pytest.mark.parametrize("tier", ["plain", "fp32"])
def test_new_params_count_even_after_a_graph_was_recorded(cupy, tier):
    models = random_model(TINY, backend=backend_for(cupy, tier)), random_model(TINY)
    x_t, outputs = np.random.default_rng(0).normal(size=(2, 8, 8, 3)), []

    def compare():
        outputs.append(models[1].predict(x_t, 500))
        for _ in range(3):
            np.testing.assert_allclose(models[0].predict(x_t, 500), outputs[-1], atol=1e-4)

    compare()
    for model in models:
        model.params = random_params(model.unet.layout, seed=1)
    compare()
    for model in models:
        model.params[:] *= 0.5
    compare()
    assert abs(np.diff(outputs, axis=0)).max(axis=(1, 2, 3, 4)).min() > 0.1


def test_minutes_are_filled_with_the_steps_that_the_cpu_would_take():
    options = {"max_steps": None, "minutes": 0.15, "blocks": 1}
    train("warm")  # so that no time goes on compiling
    started = time.perf_counter()
    train("gpu", **options)
    assert time.perf_counter() - started > 4 and len(logged("gpu")) > 1
    train("cpu", "cpu")
    assert logged("gpu")[0] == pytest.approx(logged("cpu")[0], rel=TOLERANCES["fp16"])


@pytest.mark.parametrize(("flag", "tier"), [("", "fp16"), ("--reference", "plain")])
def test_the_commands_on_the_bundled_images(capsys, flag, tier):
    for device in ("gpu", "cpu"):
        on = f"--device {device} {flag}"
        assert command(f"train {TINY_FLAGS} --max-steps 4 --out {device} {on}") == 0
        assert command(f"sample --model gpu --num-samples 2 --out {device}/samples {on}") == 0
    np.testing.assert_allclose(logged("gpu"), logged("cpu"), TOLERANCES[tier])
    images = [np.load(f"{device}/samples/samples.npz")["arr_0"] for device in ("gpu", "cpu")]
    assert pixel_difference(*images).max() <= LEVELS[tier]
    said = capsys.readouterr().err
    print(said)  # for the check on fallbacks
    assert said.count(f"on the {NAMES[tier]}") == 2
