"""The presets, and how the user's options override them."""

import math
from dataclasses import asdict, fields, replace
from typing import Any

import numpy as np

from ..arrays import Array
from ..io.datasets import parse_size
from ..io.errors import blame_file, require
from ..io.settings import Diffusion, Plan, validate_model, validate_unet
from ..nn.config import UNetConfig
from ..nn.unet import UNet
from ..training import Recipe

Options = dict[str, Any]
LSUN = UNetConfig((256, 256), 3, (128, 128, 256, 256, 512, 512), attention_levels=(4,), dropout=0.0)
PRESETS = {
    # Tuned for a few minutes on two CPU cores. Its size, channels and levels follow the data.
    "small": Plan(
        UNetConfig(widths=(24, 32, 32), blocks=1, attention_levels=(), groups=4, dropout=0.0),
        Diffusion(schedule="shifted-cosine", variance="small", skip=True),
        Recipe(5800, 20, lr=3.5e-3, warmup=50, cooldown=1.0, beta2=0.98, max_norm=0.1, flip=False),
    ),
    "cifar10": Plan(UNetConfig(), Diffusion(), Recipe()),
    "lsun256": Plan(LSUN, Diffusion(variance="small"), Recipe(1_200_000, 64, lr=2e-5)),
}


def normalised(given: Options) -> Options:
    """With those that have several forms in the one that a plan keeps."""
    options = dict(given)
    if "image_size" in options:
        options["image_size"] = parse_size(options["image_size"])
    if "attention" in options:
        options["attention"] = sorted(np.atleast_1d(options["attention"]).tolist())
    if not isinstance(options.get("schedule", ""), str):
        with blame_file("schedule must be a name, or one beta for each timestep"):
            options["schedule"] = tuple(map(float, options["schedule"]))
        options.setdefault("timesteps", len(options["schedule"]))
    return options


def make_plan(preset: str, shape: tuple[int, ...], options: Options, model: Any = None) -> Plan:
    """The preset for images of (H, W, C) `shape`, or a `model` to fine-tune, and the options."""
    base, size = PRESETS[preset], shape[:2]
    unet, diffusion = model[:2] if model else (base.unet, base.diffusion)
    defaults = {"preset": preset, "width": unet.widths[0], "hold_out": None}
    if model:
        own = asdict(diffusion) | {"channels": unet.channels, "blocks": unet.blocks}
        for name in options.keys() & {"width", "multipliers", "attention", *own} - {"class_names"}:
            problem = f"--{name} comes from the model given to --init; leave it out"
            require(options[name] == own.get(name), problem)
        if diffusion.variance == "learned" or diffusion.predict == "mean":
            defaults["loss"] = "hybrid" if diffusion.variance == "learned" else "vlb"
    unet = override(unet, options | {"image_size": size})
    unet = unet if model else shaped(replace(unet, channels=shape[2]), preset, options)
    if preset == "small":  # Adam moves each weight by about lr, so a wide layer's output moves far
        scale = min(1, base.unet.widths[0] / unet.widths[0])
        defaults["lr"] = base.recipe.lr * scale / (4 if model else 1)
    diffusion, recipe = override(diffusion, options), override(base.recipe, defaults | options)
    diffusion = replace(diffusion, skip=diffusion.skip and diffusion.predict == "eps")
    if recipe.loss == "hybrid":
        unet, diffusion = replace(unet, outputs=2), replace(diffusion, variance="learned")
    if diffusion.class_names:
        unet = replace(unet, labels=len(diffusion.class_names) + 1)
    validate_model(unet, diffusion)
    validate_objective(recipe.loss, diffusion)
    recipe = replace(recipe, warmup=min(recipe.warmup, recipe.max_steps // 10))
    return override(Plan(unet, diffusion, recipe), defaults | options)


def shaped(unet: UNetConfig, preset: str, options: Options) -> UNetConfig:
    """With its widths and attention. The preset's stays on the maps of the nearest size."""
    width, base = options.get("width", unet.widths[0]), PRESETS[preset].unet
    multipliers = [level_width / unet.widths[0] for level_width in unet.widths]
    if preset == "small":
        levels = levels_for(unet.image_size)
        multipliers = (multipliers + multipliers[-1:] * levels)[:levels]
    # The preset's multipliers may be fractions. Rounding up keeps as many groups as the width has.
    unit, multipliers = math.gcd(width, unet.groups), options.get("multipliers", multipliers)
    widths = tuple(unit * math.ceil(m * width / unit - 1e-9) for m in multipliers)
    unet = replace(unet, widths=widths, groups=math.gcd(unet.groups, *widths), attention_levels=())
    validate_unet(unet)
    heights = [unet.map_size(level)[0] for level in range(len(widths))]
    usual = [base.map_size(level)[0] for level in base.attention_levels]
    nearest = [min(heights, key=lambda height: abs(math.log(height / h))) for h in usual]
    for height in (attended := options.get("attention", nearest)):
        require(height in heights, f"--attention {height}: the maps' heights are {heights}")
    return replace(unet, attention_levels=tuple(i for i, h in enumerate(heights) if h in attended))


def initial_weights(plan: Plan) -> Array:
    unet = UNet(plan.unet)
    params = unet.layout.initial(plan.recipe.seed)
    if plan.preset == "small":  # three head starts for a short run; docs/quality.md measures each
        named = unet.layout.views(params)
        quick = unet.time.frequencies(like=params) * plan.diffusion.timesteps > 20
        named[unet.time.dense1.weight][np.tile(quick, 2)] = 0  # these sinusoids would act as noise
        named[unet.conv_in.weight] *= np.pad([[3]], 1)[..., None, None]  # 1x1: pixels stay apart
        for name in named:
            if name.endswith(("norm1.bias", "norm2.bias", "norm_out.bias")):
                named[name][:] = -0.5  # SiLU's output then has a mean of about zero
    return params


def validate_objective(loss: str, diffusion: Diffusion) -> None:
    problem = "--predict mean needs --loss vlb: the paper found a squared error on it unstable"
    require(loss == "vlb" or diffusion.predict != "mean", problem)
    problem = "this model learns its variance, which needs --loss hybrid"
    require((loss == "hybrid") == (diffusion.variance == "learned"), problem)
    problem = "--predict x0 with --loss vlb samples noise; use --predict v or --loss simple"
    require((diffusion.predict, loss) != ("x0", "vlb"), problem)  # it learns only the last steps


def override(settings: Any, options: Options) -> Any:
    names = {field.name for field in fields(settings)} & options.keys()
    return replace(settings, **{name: options[name] for name in names})


def levels_for(size: tuple[int, int]) -> int:
    """Halve the image until it is about 8 pixels across, or one time fewer if that cannot be."""
    levels = 1 + max(0, math.ceil(math.log2(min(size) / 8)))
    return levels - 1 if levels > 2 and math.gcd(*size) % 2 ** (levels - 1) else levels


def fitting_size(size: tuple[int, int], options: Options) -> tuple[int, int] | None:
    """The nearest size that `small` can halve, or None if this one will do."""
    unit = 2 ** ((len(options.get("multipliers", ())) or levels_for(size)) - 1)
    H, W = (unit * max(1, round(side / unit)) for side in size)
    return None if (H, W) == size else (H, W)
