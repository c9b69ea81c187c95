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
from ..io.errors import require, require_int
from ..io.settings import LARGENESS, Diffusion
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

    def __init__(self, model: Any, start: int, options: dict[str, Any]) -> None:
        self.network, self.abar, self.shape = model.network, model.abar, model.image_shape
        self.clip, sampler = clip_within(model.diffusion.clip), options.get("sampler", "ancestral")
        steps = start if options.get("steps") is None else options["steps"]
        require_int("--steps", steps, 1, model.diffusion.timesteps)
        steps = min(steps, start)
        passes = options.get("resample", passes_for(steps) if "inpaint" in options else 1)
        require_int("--resample", passes, 1, steps)
        repeated, single = divmod(steps, passes)  # so that the calls add up to `steps`
        self.repeats = steps - repeated - single  # network calls besides one for each step
        spacing = options.get("spacing", "logsnr" if sampler == "dpm++" else "uniform")
        self.times = SPACINGS[spacing](self.abar[: start + 1], repeated + single)

        self.sampler, variance = SAMPLERS[sampler], options.get("variance")
        if "eta" in options:
            require(sampler == "ddim", "--eta belongs to DDIM; add --sampler ddim")
            self.sampler = partial(self.sampler, eta=float(options["eta"]))
        if passes > 1:
            self.sampler = resampled(self.sampler, passes, repeated)
        chosen = choose_variance(model.diffusion, variance, every_step=repeated + single == start)
        problem = f"only --sampler ancestral has a {variance} variance; DDIM's noise is its --eta"
        require(sampler == "ancestral" or variance in (None, "small"), problem)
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
    known = variance != "learned" or diffusion.variance == "learned"
    require(known, "this model has no learned variance; train one with --loss hybrid")
    return variance
