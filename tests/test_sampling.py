from functools import partial
from itertools import product

import numpy as np
import pytest

from ddpm_np.app.route import SAMPLERS, SPACINGS
from ddpm_np.backends.backend import Backend
from ddpm_np.backends.cpu.fast_cpu import CpuBackend
from ddpm_np.extensions.ddim import ddim
from ddpm_np.extensions.targets import TARGETS
from ddpm_np.forward import from_pixels
from ddpm_np.io.settings import Diffusion
from ddpm_np.sampling import ancestral, reverse_variance
from ddpm_np.schedule import SCHEDULES, uniform_times
from tests.helpers import (
    GaussianModel,
    check_every_combination,
    mixture_denoiser,
    no_clip,
    random_model,
)


def run(sampler, denoise, abar, steps, count=6000, **options):
    rng, times = np.random.default_rng(0), uniform_times(len(abar) - 1, steps)
    noise = {t: rng.normal(size=count) for t in times}.get
    return list(sampler(denoise, noise(0), abar, times, noise, **options))


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(
    ("sampler", "largeness"), [(ancestral, 0.0), (ancestral, 1.0), (ddim, 0.0)]
)
def test_a_two_humped_distribution_is_recovered(schedule, sampler, largeness):
    abar = Diffusion(schedule=schedule).alpha_bars()
    denoise = mixture_denoiser(abar, (-0.5, 0.5), 0.1, (0.25, 0.75))
    options = {"variance": partial(reverse_variance, largeness=largeness)} if largeness else {}
    x = run(sampler, denoise, abar, 1000, clip=no_clip, **options)[-1]
    assert (x > 0).mean() == pytest.approx(0.75, abs=0.02)
    for hump, mean in ((x[x < 0], -0.5), (x[x > 0], 0.5)):
        assert (hump.mean(), hump.std()) == pytest.approx((mean, 0.1), abs=0.008)


def test_the_two_variances():
    beta = 1 - 0.5 / 0.8
    small, large = (reverse_variance(0.5, 0.8, k) for k in (0.0, 1.0))
    assert (small, large) == pytest.approx((beta * 0.2 / 0.5, beta))


def test_only_the_last_step_adds_no_noise():
    abar, asked = Diffusion().alpha_bars(), []

    def noise(t):
        asked.append(t)
        return 1.0

    *_, x = ancestral(lambda x, t: 0.0, 0.0, abar, [3, 2, 1, 0], noise, clip=lambda x_0: 0.25)
    assert asked == [3, 2] and x == pytest.approx(0.25)


def test_ddim_with_eta_1_is_ancestral_with_the_small_variance():
    abar = Diffusion().alpha_bars()
    exact = mixture_denoiser(abar, (-0.9, 0.9), 0.3, (0.5, 0.5))
    np.testing.assert_allclose(
        run(ddim, exact, abar, 37, eta=1.0), run(ancestral, exact, abar, 37), atol=1e-10
    )


@pytest.mark.parametrize(
    ("schedule", "predict", "sampler", "spacing"),
    list(product(SCHEDULES, TARGETS, SAMPLERS, SPACINGS)),
)
def test_every_combination_recovers_a_gaussian(schedule, predict, sampler, spacing):
    model = GaussianModel(Diffusion(schedule=schedule, predict=predict))
    x = from_pixels(model.sample(16, steps=200, sampler=sampler, spacing=spacing))
    assert x.mean() == pytest.approx(model.MEAN, abs=0.01)
    assert x.std() == pytest.approx(model.STD, rel=0.15)


@pytest.mark.parametrize(("schedule", "predict"), list(product(SCHEDULES, TARGETS)))
def test_every_combination_with_guidance(schedule, predict):
    check_every_combination(Backend(), schedule, predict)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_real_network_gives_the_same_images_on_plain_and_fast_operations(sampler):
    diffusion = Diffusion(variance="learned", class_names=("a", "b"), skip=True)
    models = (random_model(diffusion=diffusion, backend=b) for b in (Backend(), CpuBackend()))
    plain, fast = (model.sample(3, steps=6, sampler=sampler, guidance=2) for model in models)
    assert plain.std() > 30 and abs(plain.astype(int) - fast).max() <= 1


def test_a_learned_variance_is_the_default_and_restores_the_spread():
    model = GaussianModel(Diffusion(timesteps=20, variance="learned"))
    learned, small = (from_pixels(model.sample(variance=v)).std() for v in (None, "small"))
    signal = model.abar[1] * model.STD**2  # only the last step, which adds no noise, loses any
    expected = model.STD * (signal / (signal + 1 - model.abar[1])) ** 0.5
    assert learned == pytest.approx(expected, rel=0.03) and small < 0.8 * learned


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("steps", [1, 2, 53, 1000])
def test_steps_is_the_number_of_network_calls(steps, sampler):
    model = GaussianModel(Diffusion())
    model.sample(2, steps=steps, sampler=sampler)
    assert len(set(model.calls)) == len(model.calls) == steps and model.calls[0] == 1000


def test_the_default_variance_follows_the_step_count():
    model = GaussianModel(Diffusion(timesteps=50, variance="large"))
    for steps, expected, other in ((50, "large", "small"), (20, "small", "large")):
        images = model.sample(2, steps=steps)
        assert (images == model.sample(2, steps=steps, variance=expected)).all()
        assert (images != model.sample(2, steps=steps, variance=other)).any()


@pytest.mark.parametrize(("clip", "brightest"), [(0.25, 159), (None, 255)])
def test_x_0_is_clipped(clip, brightest):
    assert random_model(diffusion=Diffusion(clip=clip)).sample(2, steps=3).max() == brightest


def test_an_interpolation_runs_from_one_image_to_the_other():
    model = GaussianModel(Diffusion())
    a, b = (np.full(model.image_shape, grey, np.uint8) for grey in (20, 235))
    path = model.sample(5, steps=20, interpolate=(a, b), sampler="ddim", batch_size=2)
    assert (np.diff(path.mean(axis=(1, 2, 3))) > 2).all()
    assert (path[::-1] == model.sample(5, steps=20, interpolate=(b, a), sampler="ddim")).all()
