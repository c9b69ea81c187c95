from dataclasses import replace

import numpy as np
import pytest

import ddpm_np
from ddpm_np.checks.cases import TINY as TINY_UNET
from ddpm_np.forward import from_pixels, q_sample
from ddpm_np.io.checkpoint import load_checkpoint
from ddpm_np.io.settings import Diffusion
from ddpm_np.loss import l_simple
from ddpm_np.nn.network import Network
from ddpm_np.ops.cpu import CpuOps
from ddpm_np.rng import Random
from ddpm_np.training import Recipe, State, shuffled, stratified_times, train_steps
from tests.helpers import TINY, blobs


def held_out_error(model):
    """Of the estimate of x_0, so that all targets are measured alike."""
    x_0, abar = from_pixels(blobs(64, seed=1)), np.array(model.abar)
    t = np.linspace(0.3, 0.7, 64).reshape(-1, 1, 1, 1) * model.diffusion.timesteps
    t = t.astype(int)
    x_t = q_sample(x_0, np.random.default_rng(0).normal(size=x_0.shape), abar[t])
    guess = model.estimate(x_t, model.predict(x_t, t.ravel()), abar[t], abar[t - 1], "small").x_0
    return np.mean((guess - x_0) ** 2)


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


def test_each_epoch_sees_every_image_once():
    first, second = shuffled(range(20), 10, seed=0).reshape(2, 10).tolist()
    assert sorted(first) == sorted(second) == list(range(10)) and first != second


def test_times_are_uniform_on_1_to_T():
    batches = [Random.for_images(np, 0, range(3 * i, 3 * i + 3)) for i in range(2000)]
    counts = np.bincount(np.concatenate([stratified_times(random, 10) for random in batches]))
    assert counts[0] == 0 and counts[1:] == pytest.approx([600] * 10, abs=70)


@pytest.mark.parametrize("flip", [False, True])
def test_what_the_objective_is_given(flip):
    image, batches = blobs(1, size=(8, 12), channels=3), []
    network, abar = Network(TINY_UNET, CpuOps(1)), Diffusion().alpha_bars()

    def objective(output, batch):
        batches.append(batch)
        return l_simple(output, batch.eps)

    state, recipe = State.starting_at(network.layout.initial(0)), Recipe(1, 16, flip=flip)
    list(train_steps(network, state, image, abar, recipe, objective))
    ((x_0, t, eps, x_t),) = batches
    assert {a.dtype.name for a in (x_0, eps, x_t, state.params, state.ema)} == {"float32"}
    np.testing.assert_allclose(x_t, q_sample(x_0, eps, abar[t, None, None, None]), atol=1e-6)
    as_it_is = (x_0 == from_pixels(image)).all(axis=(1, 2, 3))
    mirrored = (x_0 == from_pixels(image[:, :, ::-1])).all(axis=(1, 2, 3))
    assert (as_it_is | mirrored).all() and as_it_is.any() and mirrored.any() == flip


def test_a_run_is_repeatable_and_follows_its_seed(monkeypatch):
    monkeypatch.setattr(CpuOps, "least_values", 1)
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
    plans = [
        load_checkpoint(run / "checkpoint.npz")[0].plan for run in (tiny_run, tmp_path / "barely")
    ]
    assert replace(plans[1], recipe=plans[0].recipe) == plans[0]

    before = start.params.copy()
    tuned = ddpm_np.train(blobs(64), init=start, max_steps=40, batch_size=8, threads=1)
    assert held_out_error(tuned) < held_out_error(start) and (start.params == before).all()
    with pytest.raises(ddpm_np.UserError, match="--width comes from the model"):
        ddpm_np.train(data, init=tiny_run, width=16)
