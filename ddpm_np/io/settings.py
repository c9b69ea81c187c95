"""What defines a model, and the limits within which its settings must lie."""

from dataclasses import dataclass, replace

import numpy as np

from ..arrays import Array
from ..nn.config import UNetConfig
from ..nn.unet import UNet
from ..schedule import SCHEDULES, alpha_bars
from ..training import Recipe
from .errors import require, require_choice, require_fraction, require_int

LARGENESS = {"small": 0.0, "large": 1.0}  # of the reverse step's variance
VARIANCES = [*LARGENESS, "learned"]
MAX_CLASSES = 2**16
MAX_SIDE = 2048
MAX_WIDTH = 4096
MAX_PARAMETERS = 2_000_000_000
MIN_TIMESTEPS = 20  # with fewer, the scaled linear schedule would need betas above 1


@dataclass(frozen=True)
class Diffusion:
    """The forward process, and how the model reverses it. The defaults are the paper's."""

    timesteps: int = 1000
    schedule: str | tuple[float, ...] = "linear"  # a name, or the betas themselves
    predict: str = "eps"
    variance: str = "large"  # when sampling takes all the timesteps
    clip: float | None = 1.0  # the estimate of x_0 is kept within plus and minus this
    class_names: tuple[str, ...] = ()  # a further label of the network's means "any class"
    skip: bool = False  # eps_theta is sqrt(1 - abar) x_t + sqrt(abar) times the U-Net's output

    @property
    def target(self) -> str:
        """What the U-Net itself outputs."""
        return "v" if self.skip else self.predict

    def betas(self) -> Array:
        if isinstance(self.schedule, str):
            return SCHEDULES[self.schedule](self.timesteps)
        return np.array(self.schedule, float)

    def alpha_bars(self) -> Array:
        return alpha_bars(self.betas())


@dataclass
class Plan:
    """Every setting of a training run, and how far it is: enough to resume it with no flags."""

    unet: UNetConfig
    diffusion: Diffusion
    recipe: Recipe
    preset: str = "small"
    width: int = 0  # as --width counts it
    save_every: int = 0  # 0 is a fifth of the run
    init: str | None = None
    data: str | None = None  # a path or a name; "" for the bundled images; None for an array
    data_count: int = 0
    data_crc: int = 0
    hold_out: int | None = 0  # how many images are kept out; None for the source's own split
    snapshots: bool = False
    offset_noise: float = 0.0  # of a run that began with it
    step: int = 0
    seconds: float = 0.0  # of training so far

    def lasting(self, max_steps: int) -> "Plan":
        return replace(self, recipe=replace(self.recipe, max_steps=max_steps))


def validate_model(unet: UNetConfig, diffusion: Diffusion) -> None:
    validate_unet(unet)
    named, names = isinstance(diffusion.schedule, str), diffusion.class_names
    require_int("--timesteps", diffusion.timesteps, MIN_TIMESTEPS if named else 2, 100_000)
    if named:
        require_choice("--schedule", diffusion.schedule, SCHEDULES)
    betas = diffusion.betas()
    usable = betas.shape == (diffusion.timesteps,) and (betas > 0).all() and (betas < 1).all()
    require(usable, "there must be one beta for each timestep, above 0 and below 1")
    require(diffusion.clip is None or diffusion.clip > 0, "the clipping range must be above 0")
    require_choice("--variance", diffusion.variance, VARIANCES)
    rule = "out_channels must be twice in_channels if variance_type is learned_range, else equal"
    require(unet.outputs == 1 + (diffusion.variance == "learned"), rule)
    fits = unet.labels - len(names) in (0, bool(names)) and all(isinstance(n, str) for n in names)
    require(fits, f"it has {unet.labels} class embeddings, and needs as many names or one fewer")


def validate_unet(unet: UNetConfig) -> None:
    levels = len(unet.widths)
    require_int("the number of --multipliers", levels, 1, 10)
    require_int("--channels", unet.channels, 1, 3)
    require_int("--blocks", unet.blocks, 1, 16)
    require_fraction("--dropout", unet.dropout)
    require_int("the number of classes", max(0, unet.labels - 1), 0, MAX_CLASSES)
    require_int("groups", unet.groups, 1, MAX_WIDTH)
    for width in unet.widths:
        require_int("--width times each of --multipliers", width, 4, MAX_WIDTH)
        require(width % unet.groups == 0, f"{width} channels do not make {unet.groups} groups")
    require(unet.widths[0] % 2 == 0, f"--width must be even, not {unet.widths[0]}")
    for level in unet.attention_levels:
        require_int("an attention level", level, 0, levels - 1)
    if (head := unet.attention_head_dim) is not None:
        require_int("attention_head_dim", head, 1, MAX_WIDTH)
        for width in (unet.widths[level] for level in (*unet.attention_levels, -1)):
            require(width % head == 0, f"{width} channels do not make heads of {head}")
    require_int("downsample_padding", unet.downsample_padding, 0, 1)
    require(unet.freq_shift < unet.widths[0] // 2, f"freq_shift {unet.freq_shift} is too large")
    require_fraction("norm_eps", unet.norm_eps)
    validate_size(unet.image_size, levels)
    count, most = UNet(unet).layout.size, MAX_PARAMETERS
    require(count <= most, f"{count:,} parameters are over the limit of {most:,}")


def validate_size(size: tuple[int, int], levels: int) -> None:
    (H, W), unit = size, 2 ** (levels - 1)
    for side in size:
        require_int("--image-size", side, 1, MAX_SIDE)
    near = (unit * np.maximum(1, way(np.divide(size, unit))) for way in (np.floor, np.ceil))
    cure = "use --image-size " + " or ".join(dict.fromkeys(f"{h:.0f}x{w:.0f}" for h, w in near))
    rule = f"a network of {levels} levels needs image sides that divide by {unit}"
    require(H % unit == W % unit == 0, f"{rule}, and {H}x{W} does not; {cure}")
