import numpy as np
import pytest

from ddpm_np.forward import (
    eps_from_x_0,
    from_pixels,
    q_posterior,
    q_sample,
    to_pixels,
    x_0_from_eps,
)
from ddpm_np.loss import l_simple
from ddpm_np.schedule import alpha_bars, linear_betas

BETAS = linear_betas(1000)
ABAR = alpha_bars(BETAS)


def test_pixels_survive_the_round_trip():
    pixels = np.arange(256, dtype=np.uint8)
    x = from_pixels(pixels)
    assert x.dtype == np.float32 and (x[0], x[-1]) == (-1, 1)
    assert (to_pixels(x) == pixels).all()
    assert to_pixels(np.array([-3.0, 3.0])).tolist() == [0, 255]


def test_q_sample_equals_the_chain_of_small_steps():
    mean, variance = 0.7, 0.0
    for beta in BETAS[:300]:
        mean, variance = mean * (1 - beta) ** 0.5, variance * (1 - beta) + beta
    assert q_sample(0.7, 0.0, ABAR[300]) == pytest.approx(mean)
    assert q_sample(0.0, 1.0, ABAR[300]) ** 2 == pytest.approx(variance)


def test_q_sample_can_be_undone():
    x_t = q_sample(0.3, -1.2, ABAR[600])
    assert x_0_from_eps(x_t, -1.2, ABAR[600]) == pytest.approx(0.3)
    assert eps_from_x_0(x_t, 0.3, ABAR[600]) == pytest.approx(-1.2)


@pytest.mark.parametrize(("t", "s"), [(2, 1), (500, 499), (800, 100)])
def test_posterior_is_bayes_rule(t, s):
    x_0, x_t, alpha = 0.4, 0.38, ABAR[t] / ABAR[s]
    x_s = np.linspace(-6, 6, 200_001)
    prior = (x_s - ABAR[s] ** 0.5 * x_0) ** 2 / (1 - ABAR[s])
    density = np.exp(-0.5 * (prior + (x_t - alpha**0.5 * x_s) ** 2 / (1 - alpha)))
    mean = np.average(x_s, weights=density)
    expected = mean, np.average((x_s - mean) ** 2, weights=density)
    assert q_posterior(x_0, x_t, ABAR[t], ABAR[s]) == pytest.approx(expected)


def test_posterior_mean_is_equation_11():
    t, x_t, eps, beta = 400, 0.9, -0.5, BETAS[399]
    mean, _ = q_posterior(x_0_from_eps(x_t, eps, ABAR[t]), x_t, ABAR[t], ABAR[t - 1])
    assert mean == pytest.approx((x_t - beta / (1 - ABAR[t]) ** 0.5 * eps) / (1 - beta) ** 0.5)


@pytest.mark.parametrize("shape", [(2, 4, 5, 3), (7, 2), (3,)])
def test_l_simple_and_its_gradient(shape):
    output, eps, direction = np.random.default_rng(0).normal(size=(3, *shape))
    losses, gradient = l_simple(output, eps)
    assert losses[1] == pytest.approx(np.mean((output[1] - eps[1]) ** 2))
    above, below = (l_simple(output + h * direction, eps)[0].sum() for h in (1e-5, -1e-5))
    assert (gradient * direction).sum() == pytest.approx((above - below) / 2e-5)
