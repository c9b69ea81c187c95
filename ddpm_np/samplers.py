"""From the user's options to a sampler and its timesteps."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from .extensions.ddim import ddim, quadratic_times
from .extensions.dpm_solver import dpm_solver, log_snr_times
from .extensions.repaint import passes_for, resampled
from .io.errors import require, require_choice, require_int, require_number
from .io.settings import VARIANCES, Diffusion
from .sampling import Sampler, ancestral
from .schedule import uniform_times

SAMPLERS: dict[str, Sampler] = {"ancestral": ancestral, "ddim": ddim, "dpm++": dpm_solver}
SPACINGS: dict[str, Callable[[Sequence[float], int], list[int]]] = {
    "uniform": lambda abar, steps: uniform_times(len(abar) - 1, steps),
    "quadratic": lambda abar, steps: quadratic_times(len(abar) - 1, steps),
    "logsnr": log_snr_times,
}


class Route(NamedTuple):
    sampler: Sampler
    times: list[int]
    variance: str
    repeats: int  # network calls besides one for each step


def choose_route(
    diffusion: Diffusion,
    *,
    steps: int | None = None,
    sampler: str = "ancestral",
    spacing: str | None = None,
    eta: float | None = None,
    variance: str | None = None,
    resample: int | None = None,
    inpainting: bool = False,
) -> Route:
    steps = diffusion.timesteps if steps is None else steps
    spacing = spacing or ("logsnr" if sampler == "dpm++" else "uniform")
    require_int("--steps", steps, 1, diffusion.timesteps)
    require_choice("--sampler", sampler, SAMPLERS)
    require_choice("--spacing", spacing, SPACINGS)
    if resample is None:
        resample = passes_for(steps) if inpainting else 1
    require_int("--resample", resample, 1, steps)
    repeated, single = divmod(steps, resample)  # so that the calls add up to `steps`
    function = SAMPLERS[sampler]
    if eta is not None:
        require(sampler == "ddim", "--eta belongs to DDIM; add --sampler ddim")
        require_number("--eta", eta, 0, 1)
        function = partial(function, eta=float(eta))
    if resample > 1:
        function = resampled(function, resample, repeated)
    chosen = choose_variance(diffusion, variance, repeated + single)
    require(
        sampler == "ancestral" or variance in (None, "small"),
        f"only --sampler ancestral has a {variance} variance; DDIM's noise is set by --eta",
    )
    times = SPACINGS[spacing](diffusion.alpha_bars().tolist(), repeated + single)
    return Route(function, times, chosen, steps - repeated - single)


def choose_variance(diffusion: Diffusion, variance: str | None, steps: int) -> str:
    if variance is None:  # the large variance is right for all T steps only; else it is grainy
        grainy = diffusion.variance == "large" and steps < diffusion.timesteps
        return "small" if grainy else diffusion.variance
    require_choice("--variance", variance, VARIANCES)
    require(
        variance != "learned" or diffusion.variance == "learned",
        "this model has no learned variance; train one with --loss hybrid",
    )
    return variance
