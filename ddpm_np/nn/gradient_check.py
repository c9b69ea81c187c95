"""Testing a hand-written backward pass against finite differences of its forward pass."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..arrays import Array
from .layers import Pass
from .parameters import Layout


def random_weights(layout: Layout, seed: int = 0) -> dict[str, Array]:
    """Initial weights leave the last layers silent, which would hide mistakes."""
    rng = np.random.default_rng(seed)
    return {
        name: p.mean + rng.normal(size=p.shape) / max(4, math.prod(p.shape[:-1])) ** 0.5
        for name, p in layout.parameters.items()
    }


def there_and_back(layer: Any, run: Pass, inputs: Sequence[Array]) -> dict[str, Array]:
    """The output y, the loss sum(dy y) for a fixed dy, and if `run` has grads, all gradients."""
    y = layer.forward(run, *inputs)
    dy = np.asarray(np.random.default_rng(1).normal(size=y.shape), y.dtype, like=y)
    results = {"output": y, "loss": (dy * y).sum()}
    if run.grads is not None:
        dinputs = layer.backward(run, dy)
        names = [f"input {i}" for i, x in enumerate(inputs) if x.dtype.kind == "f"]
        results |= zip(names, dinputs if isinstance(dinputs, tuple) else [dinputs], strict=False)
    return results | (run.grads or {})


def gradient_errors(layer: Any, layout: Layout, *inputs: Array, **how: Any) -> dict[str, float]:
    """The relative error of the gradient by each weight and float64 input. Right is under 1e-6.

    `layer` has a forward(run, *inputs) and a backward(run, dy). `how` are fields of their `Pass`.
    """
    rng, h, weights, errors = np.random.default_rng(2), 1e-4, random_weights(layout), {}
    zeros = {name: np.zeros_like(weight) for name, weight in weights.items()}
    grads = there_and_back(layer, Pass(weights, zeros, **how), inputs)
    floats = {f"input {i}": x for i, x in enumerate(inputs) if x.dtype.kind == "f"}
    for name, tensor in (weights | floats).items():
        direction, before, losses = rng.normal(size=tensor.shape), tensor.copy(), []
        direction /= np.linalg.norm(direction)
        for step in (h, -h):
            tensor += step * direction
            losses.append(there_and_back(layer, Pass(weights, **how), inputs)["loss"])
            tensor[...] = before
        terms = grads[name] * direction  # their sum may cancel by chance; their size does not
        slope = (losses[0] - losses[1]) / (2 * h)
        errors[name] = float(abs(terms.sum() - slope) / np.linalg.norm(terms))
    return errors
