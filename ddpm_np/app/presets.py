"""The presets, and how the user's options override them."""

import math
from dataclasses import asdict, fields, replace
from typing import Any, TypeVar

from ..extensions.objectives import LOSSES
from ..extensions.targets import TARGETS
from ..io.errors import require, require_choice, require_int
from ..io.settings import Diffusion, Plan, validate_model, validate_recipe, validate_unet
from ..nn.config import UNetConfig
from ..training import Recipe

OPTIMIZERS = ("adam", "muon")
Options = dict[str, Any]
Settings = TypeVar("Settings", UNetConfig, Diffusion, Recipe)

PRESETS = {
    # Tuned for a few minutes on two CPU cores. Its size, channels and levels follow the data.
    "small": Plan(
        UNetConfig(widths=(24, 32, 32), blocks=1, attention_levels=(), groups=4, dropout=0.0),
        Diffusion(schedule="shifted-cosine", variance="small", skip=True),
        Recipe(
            max_steps=5800,
            batch_size=20,
            lr=3.5e-3,
            warmup=50,
            cooldown=1.0,
            beta2=0.98,
            max_norm=0.1,
            flip=False,
        ),
    ),
    "cifar10": Plan(UNetConfig(), Diffusion(), Recipe()),
    "lsun256": Plan(
        UNetConfig(
            (256, 256), widths=(128, 128, 256, 256, 512, 512), attention_levels=(4,), dropout=0.0
        ),
        Diffusion(variance="small"),
        Recipe(max_steps=1_200_000, batch_size=64, lr=2e-5),
    ),
}


def make_plan(preset: str, shape: tuple[int, int, int], options: Options) -> Plan:
    """The preset for images of (H, W, C) `shape`, changed by the options."""
    base = PRESETS[preset]
    unet = replace(override(base.unet, options), image_size=shape[:2], channels=shape[2])

    width = options.get("width", unet.widths[0])
    require_int("--width", width, 4, 1024)
    multipliers = [level_width / unet.widths[0] for level_width in unet.widths]
    if preset == "small":
        levels = levels_for(unet.image_size)
        multipliers = (multipliers + multipliers[-1:] * levels)[:levels]
    # The preset's multipliers may be fractions. Rounding up keeps as many groups as the width has.
    unit = math.gcd(width, unet.groups)
    multipliers = options.get("multipliers", multipliers)
    widths = tuple(unit * math.ceil(m * width / unit - 1e-9) for m in multipliers)
    unet = replace(unet, widths=widths, groups=math.gcd(unet.groups, *widths), attention_levels=())
    validate_unet(unet)

    heights = [unet.map_size(level)[0] for level in range(len(widths))]
    nearest = [
        min(heights, key=lambda height: abs(math.log(height / base.unet.map_size(level)[0])))
        for level in base.unet.attention_levels
    ]
    attended = options.get("attention", nearest)
    for height in attended:
        require(height in heights, f"--attention {height}: the maps' heights are {heights}")
    unet = replace(unet, attention_levels=tuple(i for i, h in enumerate(heights) if h in attended))

    return finish(unet, base.diffusion, recipe_for(preset, widths[0]), options)


def fine_tuning_plan(
    preset: str, unet: UNetConfig, diffusion: Diffusion, size: tuple[int, int], options: Options
) -> Plan:
    """The preset's recipe, more gently, for a model whose weights fix everything else."""
    own = asdict(diffusion) | {"channels": unet.channels, "blocks": unet.blocks}
    del own["class_names"]  # those are the new data's
    for name in ("width", "multipliers", "attention", *own):
        require(
            name not in options or options[name] == own.get(name),
            f"--{name} comes from the model given to --init; leave it out",
        )
    unet = replace(override(unet, options), image_size=size)
    validate_unet(unet)
    recipe = recipe_for(preset, unet.widths[0])
    if preset == "small":
        recipe = replace(recipe, lr=recipe.lr / 4)
    if diffusion.predict == "mean":
        recipe = replace(recipe, loss="vlb")
    if diffusion.variance == "learned":
        recipe = replace(recipe, loss="hybrid")
    return finish(unet, diffusion, recipe, options)


def recipe_for(preset: str, width: int) -> Recipe:
    base = PRESETS[preset]
    # Adam moves each weight by about lr, so a wider layer's output moves further.
    scale = min(1, base.unet.widths[0] / width) if preset == "small" else 1
    return replace(base.recipe, lr=base.recipe.lr * scale)


def finish(unet: UNetConfig, diffusion: Diffusion, recipe: Recipe, options: Options) -> Plan:
    diffusion, recipe = override(diffusion, options), override(recipe, options)
    diffusion = replace(diffusion, skip=diffusion.skip and diffusion.predict == "eps")
    if recipe.loss == "hybrid":
        unet, diffusion = replace(unet, outputs=2), replace(diffusion, variance="learned")
    if diffusion.class_names:
        unet = replace(unet, labels=len(diffusion.class_names) + 1)
    validate_model(unet, diffusion)
    validate_recipe(recipe)
    validate_objective(recipe, diffusion)
    return Plan(unet, diffusion, replace(recipe, warmup=min(recipe.warmup, recipe.max_steps // 10)))


def validate_objective(recipe: Recipe, diffusion: Diffusion) -> None:
    require_choice("--predict", diffusion.predict, TARGETS)
    require_choice("--loss", recipe.loss, LOSSES)
    require_choice("--optimizer", recipe.optimizer, OPTIMIZERS)
    require(
        recipe.loss == "vlb" or diffusion.predict != "mean",
        "--predict mean needs --loss vlb: the paper found a plain squared error on it unstable",
    )
    require(
        (recipe.loss == "hybrid") == (diffusion.variance == "learned"),
        "this model learns its variance, which needs --loss hybrid",
    )
    require(
        (diffusion.predict, recipe.loss) != ("x0", "vlb"),
        "--predict x0 with --loss vlb learns only the last steps, which the bound weights "
        "thousands of times more, and samples noise; use --predict v or --loss simple",
    )


def override(settings: Settings, options: Options) -> Settings:
    names = {field.name for field in fields(settings)} & options.keys()
    return replace(settings, **{name: options[name] for name in names})


def levels_for(size: tuple[int, int]) -> int:
    """Halve the image until it is about 8 pixels across, or one time fewer if that cannot be."""
    levels = 1 + max(0, math.ceil(math.log2(min(size) / 8)))
    if levels > 2 and math.gcd(*size) % 2 ** (levels - 1):
        return levels - 1
    return levels


def fitting_size(size: tuple[int, int], options: Options) -> tuple[int, int] | None:
    """The nearest size that `small` can halve, or None if this one will do."""
    unit = 2 ** ((len(options.get("multipliers", ())) or levels_for(size)) - 1)
    H, W = (unit * max(1, round(side / unit)) for side in size)
    return None if (H, W) == size else (H, W)
