"""Whole steps on a tiny network: three of training, then three calls as sampling makes them.

Three, because a GPU launches the first directly, records the second, and replays the third.
"""

import numpy as np

from ..io.settings import Diffusion
from ..model import Model
from ..nn.config import UNetConfig
from ..nn.network import Network
from ..ops.reference import Ops
from ..training import Recipe, State, train_steps
from .cases import unet_case
from .measure import Tensors, random_tensors

CONFIG = UNetConfig((8, 8), 3, (16, 32), blocks=1, attention_levels=(1,), groups=4, dropout=0.2)
STEP_TOLERANCES = {"fp32": 1e-3, "fp16": 3e-2}


def run_steps(ops: Ops, seed: int = 0, config: UNetConfig = CONFIG, batch: int = 4) -> Tensors:
    """Everything that the steps report or change, as NumPy arrays."""
    rng, network, diffusion = np.random.default_rng(seed), Network(config, ops), Diffusion()
    tensors = random_tensors(unet_case("U-Net", config, batch), seed)
    params = np.concatenate([tensors[name].ravel() for name in network.layout.parameters])
    # With v > 0, an update follows the gradient's size, not its sign, which rounding can flip.
    start = {"params": params, "ema": params, "m": 0 * params, "v": np.full_like(params, 1e-5)}
    start = {name: vector.astype(np.float32) for name, vector in start.items()}
    state = State(**{name: ops.xp.array(vector) for name, vector in start.items()})
    images = rng.integers(256, size=(3 * batch, *config.image_size, config.channels), dtype="uint8")
    recipe = Recipe(max_steps=3, batch_size=batch, lr=0.01, warmup=3, seed=seed)

    reports = list(train_steps(network, state, images, diffusion.alpha_bars(), recipe))
    results = {
        "the loss": np.array([float(report.loss) for report in reports]),
        "the gradient's norm": np.array([float(report.grad_norm) for report in reports]),
    }
    for name, before in start.items():
        results[f"the change in {name}"] = ops.to_host(getattr(state, name)) - before
    for name, view in network.layout.views(results["the change in m"]).items():
        results[f"the gradient of {name}"] = view
    model = Model(network, diffusion, start["params"])
    for t in (1000, 400, 1):
        results[f"the output at t = {t}"] = model.predict(rng.normal(size=images[:batch].shape), t)
    return results


def largest_difference(found: Tensors, expected: Tensors) -> tuple[float, str]:
    """The worst relative error, and what has it. NaN counts as infinite."""
    errors = {
        name: np.linalg.norm(found[name] - tensor) / np.linalg.norm(tensor)
        for name, tensor in expected.items()
    }
    return max(
        (np.inf if np.isnan(error) else float(error), name) for name, error in errors.items()
    )
