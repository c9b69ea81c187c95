import numpy as np
import pytest

from ddpm_np.adam import adam_update, clip_gradient, learning_rate
from ddpm_np.ema import ema_update, ramped_decay
from ddpm_np.training import Recipe, State, descend


def test_two_adam_steps_by_hand():
    params, m, v = np.zeros((3, 1))
    adam_update(params, np.array([2.0]), m, v, 1, 0.1, 0.999)
    assert params[0] == pytest.approx(-0.1)
    adam_update(params, np.array([-1.0]), m, v, 2, 0.1, 0.999)
    m_hat, v_hat = (0.9 * 2 - 1) / 1.9, (0.999 * 4 + 1) / 1.999
    assert params[0] == pytest.approx(-0.1 - 0.1 * m_hat / v_hat**0.5)


def test_only_long_gradients_are_clipped():
    assert clip_gradient(np.array([3.0, 4.0]), 5.0, 2.0) == pytest.approx([1.2, 1.6])
    assert clip_gradient(np.array([0.3, 0.4]), 0.5, 2.0) == pytest.approx([0.3, 0.4])


def test_the_rate_rises_holds_and_falls():
    rates = [learning_rate(step, 2.0, 9, 0.5, 100) for step in (1, 5, 10, 51, 76, 100)]
    assert rates == pytest.approx([0.2, 1, 2, 2, 1, 0.04])
    assert learning_rate(100, 2.0, 0, 0.0, 100) == 2


def test_the_average_forgets_the_initial_weights_in_a_short_run():
    average = np.ones(1)
    for step in range(1, 101):
        ema_update(average, np.zeros(1), ramped_decay(step, 0.9999))
    assert 0 < average[0] < 1e-9
    assert ramped_decay(10**6, 0.9999) == 0.9999


@pytest.mark.parametrize("norm", [np.nan, np.inf])
def test_an_overflowing_gradient_changes_nothing(norm):
    vectors = np.ones((5, 3))
    vectors[0] = norm
    descend(State(*vectors[1:], step=1), vectors[0], norm, 0.1, Recipe())
    assert (vectors[1:] == 1).all()
