import numpy as np
import pytest

from ddpm_np.app.route import Route
from ddpm_np.extensions.ddim import ddim
from ddpm_np.extensions.dpm_solver import dpm_solver, log_snr, log_snr_times
from ddpm_np.io.settings import Diffusion
from tests.helpers import mixture_denoiser, no_clip, random_model

X_T = np.linspace(-2, 2, 9)


def test_first_order_is_ddim():
    abar = Diffusion().alpha_bars()
    route = mixture_denoiser(abar, (-0.5, 0.5), 0.1, (0.3, 0.7)), X_T, abar, log_snr_times(abar, 13)
    first, second = (list(dpm_solver(*route, None, no_clip, order)) for order in (1, 2))
    np.testing.assert_allclose(first, list(ddim(*route, None, no_clip)), atol=1e-12)
    assert not np.allclose(first, second, atol=1e-3)


@pytest.mark.parametrize("order", [1, 2])
def test_the_error_falls_at_its_order(order):
    """For Gaussian data the exact path keeps (x_t - its mean) / its spread constant."""
    abar, mean, std = Diffusion(timesteps=100_000).alpha_bars(), 0.2, 0.3

    def exact(t):
        return abar[t] ** 0.5 * mean + X_T * (abar[t] * std**2 + 1 - abar[t]) ** 0.5

    def error(steps):
        times = log_snr_times(abar, steps)
        denoise = mixture_denoiser(abar, [mean], std)
        *_, x = dpm_solver(denoise, exact(times[0]), abar, times, None, no_clip, order)
        return abs(x - exact(0)).max()

    assert np.log2(error(80) / error(160)) == pytest.approx(order, abs=0.15)


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_its_default_times_are_even_in_log_snr(schedule):
    diffusion = Diffusion(schedule=schedule)
    times = Route(random_model(diffusion=diffusion), 1000, {"sampler": "dpm++", "steps": 8}).times
    gaps = np.diff([log_snr(abar_t) for abar_t in diffusion.alpha_bars()[times[1:-1]]])
    assert gaps == pytest.approx([gaps.mean()] * 6, rel=0.05) and gaps.mean() < 2.7
