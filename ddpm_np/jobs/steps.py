"""Putting a run's settings together into the steps of Algorithm 1."""

from collections.abc import Iterator
from typing import Any

from ..extensions.guidance import with_label_dropout
from ..extensions.objectives import make_objective
from ..extensions.offset_noise import offset_noise
from ..extensions.targets import TARGETS
from ..io.settings import LARGENESS
from ..nn.network import Network
from ..training import Recipe, Report, State, train_steps
from .start import Start


def steps_of(start: Start, network: Network, state: State, recipe: Recipe) -> Iterator[Report]:
    diffusion, xp = start.header.plan.diffusion, network.ops.xp
    abar, largeness = diffusion.alpha_bars(), LARGENESS.get(diffusion.variance)
    objective = make_objective(xp, recipe.loss, TARGETS[diffusion.predict], abar, largeness)
    extras: dict[str, Any] = {}
    if recipe.offset_noise:
        extras["draw_eps"] = offset_noise(xp, recipe.offset_noise)
    if start.labels is not None:
        extras["label"] = with_label_dropout(xp, start.labels, len(diffusion.class_names))
    return train_steps(network, state, start.images, abar, recipe, objective, **extras)


def describe(start: Start, network: Network) -> str:
    recipe = start.header.plan.recipe
    return (
        f"{network.layout.size:,} parameters on {len(start.images):,} images of "
        f"{'x'.join(map(str, start.images.shape[1:]))}: {recipe.max_steps:,} steps of "
        f"{recipe.batch_size} on the {network.ops.name}"
    )
