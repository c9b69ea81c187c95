import numpy as np
import pytest

from ddpm_np.app.route import SPACINGS
from ddpm_np.schedule import SCHEDULES, alpha_bars, cosine_betas, linear_betas, uniform_times


def test_the_papers_schedule():
    betas = linear_betas(1000)
    abar = alpha_bars(betas)
    assert (betas[0], betas[-1]) == pytest.approx((1e-4, 0.02))
    assert abar.dtype == np.float64 and abar[0] == 1 and len(abar) == 1001
    assert abar[-1] == pytest.approx(4.036e-5, rel=1e-3)


def test_cosine_schedule():
    abar = alpha_bars(cosine_betas(1000))
    angle = np.array([0.008, 0.508]) / 1.008 * np.pi / 2
    assert abar[500] == pytest.approx((np.cos(angle[1]) / np.cos(angle[0])) ** 2)
    assert cosine_betas(1000)[-1] == 0.999


def test_a_shift_scales_the_signal_to_noise_ratio():
    plain, shifted = (alpha_bars(cosine_betas(1000, shift))[1:-1] for shift in (1, 0.25))
    assert shifted / (1 - shifted) == pytest.approx(0.25 * plain / (1 - plain))


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("T", [20, 100, 1000, 4000])
def test_every_schedule_ends_in_noise(name, T):
    abar = alpha_bars(SCHEDULES[name](T))
    assert (np.diff(abar) < 0).all() and 0 < abar[-1] < 1e-4


@pytest.mark.parametrize("spacing", SPACINGS)
@pytest.mark.parametrize("T", [20, 333, 1000])
def test_any_number_of_steps_is_exact_and_starts_at_T(spacing, T):
    abar = alpha_bars(SCHEDULES["cosine" if T % 2 else "linear"](T)).tolist()
    for steps in {*range(1, T + 1, 1 + T // 100), T - 1, T}:
        times = SPACINGS[spacing](abar, steps)
        assert (len(times), times[0], times[-1]) == (steps + 1, T, 0)
        assert (np.diff(times) < 0).all()


def test_spacings():
    assert uniform_times(1000, 3) == [1000, 667, 333, 0]
    assert SPACINGS["quadratic"](range(1001), 4) == [1000, 562, 250, 62, 0]
