"""Two ways to test a case: against finite differences, and against another backend."""

import math
from typing import Any

import numpy as np

from ..arrays import Array
from ..nn.layers import Pass
from ..ops.reference import Ops
from ..rng import Random
from .cases import Case

GRADIENT_TOLERANCE = 1e-6
FLOAT32_TOLERANCE = 1e-4
FLOAT16_TOLERANCE = 6e-2  # of the largest error in a tensor, not of the typical one
Tensors = dict[str, Array]


def random_tensors(case: Case, seed: int) -> Tensors:
    """Parameters, then inputs. All are random: a layer near zero would hide mistakes."""
    rng = np.random.default_rng(seed)
    tensors = {
        name: p.mean + rng.normal(size=p.shape) / max(4, math.prod(p.shape[:-1])) ** 0.5
        for name, p in case.layout.parameters.items()
    }
    return tensors | {f"input {i}": rng.normal(size=shape) for i, shape in enumerate(case.inputs)}


def weighting(y: Array) -> Array:
    """The loss under test is sum(weighting * y), so this is dy."""
    return np.random.default_rng([0, 1]).normal(size=y.shape)


def run_case(ops: Ops, case: Case, tensors: Tensors, dtype: Any, backward: bool) -> Tensors:
    """The output, and if asked the gradient of every tensor, as NumPy arrays."""
    xp = ops.xp
    weights = {name: xp.asarray(tensor.astype(dtype)) for name, tensor in tensors.items()}
    names = [f"input {i}" for i in range(len(case.inputs))]
    inputs = [weights.pop(name) for name in names]
    grads = {name: xp.zeros_like(weight) for name, weight in weights.items() if backward}
    batch = case.inputs[0][2] if inputs else 1
    random = Random.for_images(xp, 0, range(batch))
    run = Pass(ops, ops.prepare(weights, case.convs, backward), grads if backward else None, random)
    y = case.forward(run, *inputs)
    if backward:
        dinputs = case.backward(run, xp.asarray(weighting(y).astype(dtype)))
        grads |= zip(names, dinputs if isinstance(dinputs, tuple) else [dinputs], strict=True)
    return {name: ops.to_host(array) for name, array in {"output": y, **grads}.items()}


def gradient_error(ops: Ops, case: Case, seed: int = 0) -> float:
    """The worst relative error of any tensor's gradient along a random direction, in float64."""
    rng, h = np.random.default_rng([seed, 2]), 1e-4
    tensors = random_tensors(case, seed)
    results = run_case(ops, case, tensors, np.float64, backward=True)
    dy = weighting(results["output"])
    errors = []
    for name, tensor in tensors.items():
        direction = rng.normal(size=tensor.shape) / np.sqrt(tensor.size)
        above, below = (
            run_case(ops, case, tensors | {name: tensor + step * direction}, np.float64, False)
            for step in (h, -h)
        )
        measured = ((above["output"] - below["output"]) * dy).sum() / (2 * h)
        terms = results[name] * direction  # their sum may cancel by chance; their size does not
        errors.append(abs(terms.sum() - measured) / np.linalg.norm(terms))
    return float(np.max(errors))


def disagreement(ops: Ops, case: Case, seed: int = 0) -> float:
    """The worst relative difference, in the output or a gradient, from the float64 reference."""
    tensors = random_tensors(case, seed)
    expected = run_case(Ops(), case, tensors, np.float64, backward=True)
    found = run_case(ops, case, tensors, np.float32, backward=True)
    errors = [abs(found[name] - e).max() / abs(e).max() for name, e in expected.items()]
    return float(np.max(errors))
