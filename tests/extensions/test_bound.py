import math
from itertools import product

import numpy as np
import pytest

import ddpm_np
from ddpm_np.extensions.bound import decoder_nll, log_tail, prior_term, step_term
from ddpm_np.extensions.likelihood import choose_times
from ddpm_np.extensions.objectives import Tables, hybrid, vlb
from ddpm_np.extensions.targets import TARGETS, coefficients
from ddpm_np.forward import q_sample, to_pixels, x_0_from_eps
from ddpm_np.io.settings import Diffusion
from ddpm_np.loss import l_simple
from ddpm_np.training import Batch
from tests.helpers import GaussianModel

LEVELS = np.arange(256) / 127.5 - 1


def test_the_normal_tail():
    z = np.linspace(-8, 36, 999)
    exact = [math.log(math.erfc(value / math.sqrt(2)) / 2) for value in z]
    np.testing.assert_allclose(log_tail(z), exact, atol=1e-10, rtol=0)
    far = np.array([100.0, 1e3])
    series = -far * far / 2 - np.log(far * math.sqrt(2 * math.pi)) - far**-2
    np.testing.assert_allclose(log_tail(far), series, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("mean", "std"), list(product([-7, -1, 0.123, 1.01], [1e-3, 0.01, 0.5])))
def test_the_decoders_bins_sum_to_one(mean, std):
    nll, dmean, dlog_var = decoder_nll(LEVELS, mean, std)
    assert np.exp(-nll).sum() == pytest.approx(1, abs=1e-9)
    assert np.isfinite([nll, dmean, dlog_var]).all()


def test_the_prior_term():
    nats = 0.5 * (0.2 * 0.25 + 0.8 - 1 - math.log(0.8))
    assert prior_term(np.full((1, 2, 2, 1), 0.5), 0.2) == pytest.approx([nats / math.log(2)])


def noised(abar, t):
    rng = np.random.default_rng(0)
    x_0, eps = rng.choice(LEVELS, (len(t), 4, 5, 3)), rng.normal(size=(len(t), 4, 5, 3))
    x_0[:, 0, :2] = [[-1], [1]]
    return x_0, t, eps, q_sample(x_0, eps, abar[t, None, None, None])


def test_a_kl_term_is_the_weighted_eps_error_of_equation_12():
    abar, t = Diffusion().alpha_bars(), 300
    x_0, times, eps, x_t = noised(abar, np.array([t]))
    beta = 1 - abar[t] / abar[t - 1]
    variance = beta * (1 - abar[t - 1]) / (1 - abar[t])
    guess = x_0_from_eps(x_t, eps + 0.5, abar[t])
    nats = 0.25 * beta**2 / (2 * variance * (1 - beta) * (1 - abar[t]))
    assert step_term(guess, 0.0, x_0, x_t, times, abar)[0] == pytest.approx([nats / math.log(2)])


ABAR = Diffusion(schedule="cosine").alpha_bars()
X_0, TIMES, EPS, X_T = noised(ABAR, np.array([1, 2, 30, 999, 1000]))
GIVEN = EPS, X_T, Batch(X_0, TIMES, None, None)


@pytest.mark.parametrize("largeness", [0.0, 1.0])
def test_the_gradient_of_the_bound(largeness):
    tables = Tables(ABAR, np.ones_like(ABAR), largeness)
    output, direction = np.random.default_rng(1).normal(size=(2, *X_0.shape))
    above, below = (vlb(tables, output + h * direction, *GIVEN)[0] for h in (1e-5, -1e-5))
    slope = (vlb(tables, output, *GIVEN)[1] * direction).sum(axis=(1, 2, 3))
    np.testing.assert_allclose(slope, (above - below) / 2e-5, rtol=1e-6, atol=1e-8)


def test_the_hybrid_gradient_is_l_simples_for_the_mean_and_the_bounds_for_the_variance():
    tables = Tables(ABAR, np.full_like(ABAR, 4), 1.0)
    error, v, direction = np.random.default_rng(1).normal(size=(3, *X_0.shape))
    mean = EPS + 0.01 * error

    def loss(v):
        return hybrid(tables, np.concatenate([mean, v], axis=-1), *GIVEN)

    dmean, dv = np.split(loss(v)[1], 2, axis=-1)
    assert (dmean == l_simple(mean, EPS)[1]).all()
    above, below = (loss(v + h * direction)[0] for h in (1e-3, -1e-3))
    slope = (dv * direction).sum(axis=(1, 2, 3))
    np.testing.assert_allclose(slope, (above - below) / 2e-3, rtol=1e-5, atol=1e-12)
    mean = EPS  # so that nothing is clipped. At v = 1 the variance is the large one.
    expected = 0.001 * vlb(tables, mean, *GIVEN)[0]
    np.testing.assert_allclose(4 * loss(np.ones_like(v))[0][1:], expected[1:], 1e-4, 1e-12)


def test_the_best_learned_variance_beats_both_fixed_ones():
    model = GaussianModel(Diffusion(timesteps=50, variance="learned"))
    x = to_pixels(np.random.default_rng(0).normal(model.MEAN, model.STD, (4, *model.image_shape)))
    learned, *fixed = (
        ddpm_np.evaluate(model, x, variance=variance, exact=True)["bits_per_dim"]
        for variance in (None, "small", "large")
    )
    assert learned < min(fixed) - 0.01


@pytest.mark.parametrize("predict", TARGETS)
def test_a_perfect_output_gives_eps_back(predict):
    x_0, eps, x_t, beta = 0.3, -1.1, q_sample(0.3, -1.1, 0.6), 1 - 0.6 / 0.7
    mean = (x_t - beta / 0.4**0.5 * eps) / (1 - beta) ** 0.5
    outputs = {"eps": eps, "x0": x_0, "v": 0.6**0.5 * eps - 0.4**0.5 * x_0}
    output = outputs.get(predict, (mean - x_t) / beta**0.5)
    assert coefficients(predict, np.array([1, 0.7, 0.6]))[:, 2] @ [x_t, output] == pytest.approx(
        eps
    )


def test_the_drawn_terms_have_no_bias():
    t, weight = choose_times(50_000, 6, exact=False, seed=0)
    assert np.bincount(t.ravel(), weight.ravel()) / 50_000 == pytest.approx([0] + [1] * 6, abs=0.02)


@pytest.mark.parametrize("variance", ["small", "large"])
def test_the_estimate_agrees_with_the_exact_sum_and_bounds_the_entropy(variance):
    model = GaussianModel(Diffusion())
    x = np.random.default_rng(0).normal(model.MEAN, model.STD, (1000, *model.image_shape))
    estimate = ddpm_np.evaluate(model, to_pixels(x), variance=variance)
    exact = ddpm_np.evaluate(model, to_pixels(x), variance=variance, num_images=16, exact=True)
    error = math.hypot(estimate["standard_error"], exact["standard_error"])
    assert abs(estimate["bits_per_dim"] - exact["bits_per_dim"]) < 3 * error < 0.2
    entropy = math.log2(model.STD * 127.5 * math.sqrt(2 * math.pi * math.e))
    assert entropy < exact["bits_per_dim"]

    abar, before = np.array(model.abar[2:]), np.array(model.abar[1:-1])
    beta = 1 - abar / before
    small = beta * (1 - before) / (1 - abar)
    reverse = small if variance == "small" else beta
    x_0_error = model.STD**2 * (1 - abar) / (abar * model.STD**2 + 1 - abar)
    mean_error = before * beta**2 / (1 - abar) ** 2 * x_0_error
    nats = 0.5 * (np.log(reverse / small) + (small + mean_error) / reverse - 1).sum()
    assert exact["rate"] == pytest.approx(nats / math.log(2), rel=0.01)
    parts = sum(estimate[part] for part in ("prior", "rate", "distortion"))
    assert parts == pytest.approx(estimate["bits_per_dim"])
