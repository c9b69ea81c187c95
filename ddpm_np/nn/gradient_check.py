"""Testing a hand-written backward pass against finite differences of its forward pass."""

import math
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


def gradient_errors(layer: Any, layout: Layout, *inputs: Array, **how: Any) -> dict[str, float]:
    """The relative error of the gradient by each weight and float64 input. Right is under 1e-6.

    `layer` has a forward(run, *inputs) and a backward(run, dy). `how` are fields of their `Pass`.
    """
    rng, h, weights, errors = np.random.default_rng(2), 1e-4, random_weights(layout), {}
    grads = {name: np.zeros_like(weight) for name, weight in weights.items()}
    floats = {f"input {i}": x for i, x in enumerate(inputs) if x.dtype.kind == "f"}
    run = Pass(weights, grads, **how)
    dy = rng.normal(size=layer.forward(run, *inputs).shape)  # so the loss is sum(dy y)
    dinputs = layer.backward(run, dy)
    grads |= zip(floats, dinputs if isinstance(dinputs, tuple) else [dinputs], strict=False)
    for name, tensor in (weights | floats).items():
        direction, before, losses = rng.normal(size=tensor.shape), tensor.copy(), []
        direction /= np.linalg.norm(direction)
        for step in (h, -h):
            tensor += step * direction
            losses.append((dy * layer.forward(Pass(weights, **how), *inputs)).sum())
            tensor[...] = before
        terms = grads[name] * direction  # their sum may cancel by chance; their size does not
        slope = (losses[0] - losses[1]) / (2 * h)
        errors[name] = float(abs(terms.sum() - slope) / np.linalg.norm(terms))
    return errors
