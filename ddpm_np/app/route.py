"""The way from noise to an image: a sampler, its timesteps, and the network that it calls."""

from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..arrays import Array
from ..backends.threads import pulse
from ..extensions.ddim import ddim, invert, quadratic_times
from ..extensions.dpm_solver import dpm_solver, log_snr_times
from ..extensions.learned_variance import TwoOutputs
from ..extensions.repaint import passes_for, resampled
from ..io.errors import keywords_checked, require, require_choice, require_int, require_number
from ..io.settings import LARGENESS, VARIANCES, Diffusion
from ..nn.layers import Pass
from ..rng import Random
from ..sampling import Clip, Sampler, ancestral, reverse_variance
from ..schedule import uniform_times

SAMPLERS: dict[str, Sampler] = {"ancestral": ancestral, "ddim": ddim, "dpm++": dpm_solver}
SPACINGS: dict[str, Callable[[Sequence[float], int], list[int]]] = {
    "uniform": lambda abar, steps: uniform_times(len(abar) - 1, steps),
    "quadratic": lambda abar, steps: quadratic_times(len(abar) - 1, steps),
    "logsnr": log_snr_times,
}


class Route:
    """From time `start` down to 0. It holds no weights, so that it can be sent to any worker."""

    correct: Clip | None = None  # makes x_0 agree with what is known

    @keywords_checked
    def __init__(
        self,
        model: Any,
        start: int,
        inpainting: bool = False,
        *,
        steps: int | None = None,
        sampler: str = "ancestral",
        spacing: str | None = None,
        eta: float | None = None,
        variance: str | None = None,
        resample: int | None = None,
    ) -> None:
        self.network, self.abar, self.shape = model.network, model.abar, model.image_shape
        self.clip = clip_within(model.diffusion.clip)
        steps = start if steps is None else steps
        spacing = spacing or ("logsnr" if sampler == "dpm++" else "uniform")
        require_int("--steps", steps, 1, model.diffusion.timesteps)
        steps = min(steps, start)
        require_choice("--sampler", sampler, SAMPLERS)
        require_choice("--spacing", spacing, SPACINGS)
        if resample is None:
            resample = passes_for(steps) if inpainting else 1
        require_int("--resample", resample, 1, steps)
        repeated, single = divmod(steps, resample)  # so that the calls add up to `steps`
        self.repeats = steps - repeated - single  # network calls besides one for each step
        self.times = SPACINGS[spacing](self.abar[: start + 1], repeated + single)

        self.sampler = SAMPLERS[sampler]
        if eta is not None:
            require(sampler == "ddim", "--eta belongs to DDIM; add --sampler ddim")
            require_number("--eta", eta, 0, 1)
            self.sampler = partial(self.sampler, eta=float(eta))
        if resample > 1:
            self.sampler = resampled(self.sampler, resample, repeated)
        chosen = choose_variance(model.diffusion, variance, every_step=repeated + single == start)
        require(
            sampler == "ancestral" or variance in (None, "small"),
            f"only --sampler ancestral has a {variance} variance; DDIM's noise is set by --eta",
        )
        self.variance = chosen if sampler == "ancestral" else None

    def denoiser(self, run: Pass, labels: Array) -> TwoOutputs:
        def outputs(x_t: Array, t: int) -> Array:
            pulse(len(x_t))
            times = np.full_like(x_t, t, np.int64, shape=len(x_t))
            return self.network.forward(run, x_t, times, labels)

        return TwoOutputs(outputs)

    def down(
        self, run: Pass, keys: Array, labels: Array, x: Array, filmed: Container[int] = ()
    ) -> Array:
        """(N, frames, H, W, C): x_t and its x_0 at each time that is filmed, and then the image."""
        denoiser, frames = self.denoiser(run, labels), dict[int, Any]()

        def noise(t: int) -> Array:
            return Random(keys).fork(t).normal(*self.shape)

        def clip(x_0: Array) -> Array:
            x_0 = self.correct(self.clip(x_0)) if self.correct else self.clip(x_0)
            if denoiser.t in filmed:
                frames.setdefault(denoiser.t, (denoiser.x_t, x_0))
            return x_0

        options: dict[str, Any] = {"clip": clip}
        if self.variance == "learned":
            options["variance"] = denoiser.variance
        elif self.variance:
            options["variance"] = partial(reverse_variance, largeness=LARGENESS[self.variance])
        x = noise(0) if x is None else x
        for x_s in self.sampler(denoiser.eps_theta, x, self.abar, self.times, noise, **options):
            x = x_s
        return np.stack([*(frame for pair in frames.values() for frame in pair), x], axis=1)

    def up(self, run: Pass, x_0: Array, labels: Array) -> Array:
        return invert(self.denoiser(run, labels).eps_theta, x_0, self.abar, self.times, self.clip)


def clip_within(limit: float | None) -> Clip:
    return lambda x_0: (x_0 if limit is None else x_0.clip(-limit, limit)).astype(np.float32)


def choose_variance(diffusion: Diffusion, variance: str | None, every_step: bool = True) -> str:
    if variance is None:  # the large variance is right for all T steps only; else it is grainy
        grainy = diffusion.variance == "large" and not every_step
        return "small" if grainy else diffusion.variance
    require_choice("--variance", variance, VARIANCES)
    require(
        variance != "learned" or diffusion.variance == "learned",
        "this model has no learned variance; train one with --loss hybrid",
    )
    return variance
