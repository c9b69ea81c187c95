import numpy as np
import pytest

import ddpm_np
from ddpm_np.forward import from_pixels, q_sample, x_0_from_eps
from ddpm_np.io.checkpoint import load_checkpoint
from ddpm_np.training import Recipe, draw_batch
from tests.helpers import TINY, blobs


def held_out_error(model):
    """Of the estimate of x_0, so that all targets are measured alike."""
    x_0 = from_pixels(blobs(64, seed=1))
    t = (np.linspace(0.3, 0.7, 64) * model.diffusion.timesteps).astype(int)
    abar_t = np.array(model.abar)[t].reshape(-1, 1, 1, 1)
    x_t = q_sample(x_0, np.random.default_rng(0).normal(size=x_0.shape), abar_t)
    eps = model.map(model.network.forward, x_t, t)[..., :1]
    return np.mean((x_0_from_eps(x_t, eps, abar_t).clip(-1, 1) - x_0) ** 2)


@pytest.mark.parametrize(
    ("predict", "loss"),
    [(p, "simple") for p in ("eps", "x0", "v")]
    + [("eps", "hybrid")]
    + [(p, "vlb") for p in ("eps", "v", "mean")],
)
def test_a_short_run_lowers_held_out_loss(predict, loss):
    options = TINY | {"predict": predict, "loss": loss}
    untrained = ddpm_np.train(blobs(256), max_steps=1, lr=1e-9, **options)
    trained = ddpm_np.train(blobs(256), max_steps=120, **options)
    assert held_out_error(trained) < 0.7 * held_out_error(untrained)


def test_each_epoch_sees_every_point_once():
    points, recipe = np.arange(10.0).reshape(10, 1), Recipe(batch_size=4)
    drawn = [draw_batch(points, 50, recipe, step).x_0 for step in range(1, 6)]
    first, second = np.reshape(drawn, (2, 10)).tolist()
    assert sorted(first) == sorted(second) == list(range(10)) and first != second


def test_times_are_uniform_on_1_to_T():
    times = [draw_batch(np.zeros(1), 10, Recipe(batch_size=3), step).t for step in range(1, 2001)]
    counts = np.bincount(np.concatenate(times))
    assert counts[0] == 0 and counts[1:] == pytest.approx([600] * 10, abs=70)


@pytest.mark.parametrize("flip", [False, True])
def test_what_a_batch_holds(flip):
    image = blobs(1, size=(8, 12), channels=3)
    batch = draw_batch(image, 50, Recipe(1, 16, flip=flip), 1, conditions=np.array([7]))
    assert (
        batch.x_0.dtype == np.float32 and batch.weight.sum() == 1 and (batch.condition == 7).all()
    )
    as_it_is = (batch.x_0 == from_pixels(image)).all(axis=(1, 2, 3))
    mirrored = (batch.x_0 == from_pixels(image[:, :, ::-1])).all(axis=(1, 2, 3))
    assert (as_it_is | mirrored).all() and as_it_is.any() and mirrored.any() == flip


def test_a_run_is_repeatable_and_follows_its_seed(monkeypatch):
    monkeypatch.setattr("ddpm_np.backends.cpu.fast_cpu.LEAST_VALUES", 1)
    options = TINY | {"max_steps": 3, "threads": 2, "dropout": 0.1}
    a, b, other = (ddpm_np.train(blobs(3), seed=seed, **options).params for seed in (0, 0, 1))
    assert (a == b).all() and (a != other).any()


def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path):
    with pytest.raises(ddpm_np.UserError, match=r"diverged.*--lr"):
        ddpm_np.train(blobs(8), out="run", max_steps=60, lr=1e30, **TINY)
    header, vectors = load_checkpoint(tmp_path / "run" / "checkpoint.npz", "params")
    assert header.step == 0 and abs(vectors["params"]).max() <= 1
    assert not (tmp_path / "run" / "samples.png").exists()


def test_fine_tuning_starts_from_the_model_and_learns(tiny_run, tmp_path):
    start = ddpm_np.load(tiny_run)
    data = blobs(64, size=(16, 16), channels=3)  # brought to the model's size and channels
    barely = ddpm_np.train(data, init=tiny_run, out="barely", max_steps=1, lr=1e-9)
    np.testing.assert_allclose(barely.params, start.params, atol=1e-6)
    plans = [load_checkpoint(run / "checkpoint.npz")[0] for run in (tiny_run, tmp_path / "barely")]
    assert (plans[1].unet, plans[1].diffusion) == (plans[0].unet, plans[0].diffusion)

    before = start.params.copy()
    tuned = ddpm_np.train(blobs(64), init=start, max_steps=40, batch_size=8, threads=1)
    assert held_out_error(tuned) < held_out_error(start) and (start.params == before).all()
    with pytest.raises(ddpm_np.UserError, match="--width comes from the model"):
        ddpm_np.train(data, init=tiny_run, width=16)
