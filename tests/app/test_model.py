import numpy as np
import pytest

import ddpm_np
from ddpm_np.backends.cpu.fast_cpu import CpuBackend
from ddpm_np.io.settings import Diffusion
from tests.helpers import TINY, GaussianModel, blobs, random_model


def test_image_i_depends_only_on_the_seed_and_i(tiny_run, monkeypatch):
    monkeypatch.setattr("ddpm_np.backends.cpu.fast_cpu.LEAST_VALUES", 1)
    images = ddpm_np.load(tiny_run, threads=2).sample(7, steps=10)
    model = ddpm_np.load(tiny_run, threads=1)
    assert images.shape == (7, 8, 8, 1) and images.dtype == np.uint8
    assert abs(model.sample(4, steps=10, batch_size=3).astype(int) - images[:4]).max() <= 1
    assert abs(model.sample(4, steps=10, seed=1).astype(int) - images[:4]).max() > 30
    assert len(np.unique(images, axis=0)) == 7


def test_predict_takes_one_time_or_many():
    model, x = random_model(), np.random.default_rng(0).normal(size=(3, 8, 12, 3))
    each = model.predict(x, np.array([1, 500, 1000]))
    assert each.shape == x.shape and each.dtype == np.float32
    np.testing.assert_allclose(model.predict(x, 500)[1], each[1], atol=1e-5)
    assert abs(model.predict(x, 500)[0] - each[0]).max() > 1e-2


@pytest.mark.parametrize(
    ("shape", "t", "message"),
    [
        ((2, 3, 8, 12), 1, "N x H x W x 3"),
        ((2, 7, 12, 3), 1, "divide by 2"),
        ((2, 8, 12, 3), 0, "from 1 to 1000"),
        ((2, 8, 12, 3), 1001, "from 1 to 1000"),
        ((2, 8, 12, 3), 0.5, "whole numbers"),
        ((2, 8, 12, 3), [1, 2, 3], "one time or 2"),
    ],
)
def test_predict_refuses(shape, t, message):
    with pytest.raises(ddpm_np.UserError, match=message):
        random_model().predict(np.zeros(shape), t)


def test_nan_never_becomes_a_picture():
    model = random_model()
    model.params[-1] = np.nan
    with pytest.raises(ddpm_np.UserError, match="NaN"):
        model.sample(1, steps=2)


def test_given_noise_decides_a_ddim_sample():
    model, noise = random_model(), np.random.default_rng(0).normal(size=(3, 8, 12, 3))
    images = model.sample(noise=noise, steps=3, sampler="ddim")
    reverse = model.sample(noise=noise[::-1], steps=3, sampler="ddim", seed=9, batch_size=2)
    assert len(images) == 3 and abs(images.astype(int) - reverse[::-1]).max() <= 1


@pytest.mark.parametrize("shape", [(8, 8, 1), (12, 20, 3), (30, 50, 3), (5, 7, 1), (1, 1, 3)])
def test_grey_colour_and_non_square_images(shape):
    options = TINY | {"multipliers": None, "batch_size": 2}
    model = ddpm_np.train(blobs(3, size=shape[:2], channels=shape[2]), max_steps=2, **options)
    assert model.sample(1, steps=2).shape == (1, *shape)


@pytest.mark.parametrize("threads", [1, 2])
def test_changed_params_count_in_full_from_the_next_call(monkeypatch, threads):
    monkeypatch.setattr("ddpm_np.backends.cpu.fast_cpu.LEAST_VALUES", 1)
    model, x = random_model(backend=CpuBackend(threads)), np.ones((4, 8, 12, 3))
    first, held = model.predict(x, 9), model.params
    other = random_model()
    other.params = held / 2
    halved = other.predict(x, 9)
    assert abs(halved - first).max() > 0.1
    model.predict(x, 9)
    held /= 2
    np.testing.assert_allclose(model.predict(x, 9), halved, atol=1e-5)
    model.params = 2 * other.params
    np.testing.assert_allclose(model.predict(x, 9), first, atol=1e-5)
    with pytest.raises(ddpm_np.UserError, match="params must be"):
        model.params = held[1:]


def test_behind_the_skip_predict_still_gives_eps():
    x, t = np.random.default_rng(0).normal(size=(2, 8, 12, 3)), np.array([5, 900])
    plain, skipping = (random_model(diffusion=Diffusion(skip=skip)) for skip in (False, True))
    abar = np.array(plain.abar)[t].reshape(-1, 1, 1, 1)
    expected = (1 - abar) ** 0.5 * x + abar**0.5 * plain.predict(x, t)
    np.testing.assert_allclose(skipping.predict(x, t), expected, atol=1e-5)


def test_a_model_says_what_it_is():
    assert "8x12x3 images" in repr(random_model()) and "T = 1000" in repr(random_model())


def test_a_stronger_edit_leaves_less_of_the_image():
    model, image = GaussianModel(Diffusion()), blobs(1, size=(8, 12), channels=3)[0] // 3 + 120
    edits = [model.sample(8, edit=image, strength=s, steps=30) for s in (0, 0.05, 0.2, 1)]
    changes = [abs(edit.astype(int) - image).mean() for edit in edits]
    assert changes[0] < 2 and (np.diff(changes) > 0).all()
    assert model.calls[0] == 1 and model.calls[1] == 50 and len(model.calls) == 1 + 3 * 30


@pytest.mark.parametrize("spacing", [None, "quadratic"])
def test_ddim_from_the_inverted_noise_gives_the_images_back(tiny_run, spacing):
    model, images, route = (
        ddpm_np.load(tiny_run),
        blobs(5, seed=3),
        {"steps": 25, "spacing": spacing},
    )
    noise = model.invert(images, **route)
    assert abs(model.sample(noise=noise, sampler="ddim", **route).astype(int) - images).mean() < 2
    assert noise.shape == images.shape and noise.dtype == np.float32


@pytest.mark.parametrize(
    ("call", "hint"),
    [
        (lambda run: ddpm_np.train(max_step=3), "max_steps"),
        (lambda run: ddpm_np.load(run, thread=1), "threads"),
        (lambda run: ddpm_np.load(run).sample(step=3), "steps"),
        (lambda run: ddpm_np.sample(run, sampeler="ddim"), "sampler"),
        (lambda run: ddpm_np.evaluate(run, blobs(2), devise="cpu"), "device"),
        (lambda run: ddpm_np.load_data(imagesize=8), "image_size"),
        (lambda run: ddpm_np.train(schedule=print), "one beta"),
    ],
)
def test_a_mistake_in_a_keyword_is_a_user_error(tiny_run, call, hint):
    with pytest.raises(ddpm_np.UserError, match=hint):
        call(tiny_run)
