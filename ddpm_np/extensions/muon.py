"""Muon (Jordan et al. 2024): a hidden layer's matrix moves equally far in all its directions.

Adam's first moment is dominated by a few directions. Muon keeps its singular vectors and sets
its singular values to about one. All other tensors are left to Adam, and no state is added.
"""

import math

import numpy as np

from ..adam import BETA1, adam_update, clip_gradient
from ..arrays import Array
from ..ema import ema_update, ramped_decay
from ..nn.parameters import Layout
from ..training import Recipe, State

SIZE = 0.4  # the root mean square of a matrix's step, as a share of the learning rate
ROUNDS = 5
QUINTIC = 3.4445, -4.7750, 2.0315  # Jordan's: it lifts small singular values as fast as it can


def orthogonalise(X: Array) -> Array:
    """Newton-Schulz iteration on a stack of matrices, each at least as tall as it is wide.

    A round multiplies X by a polynomial P of the small A = X^T X, so X can wait for all at once.
    """
    (a, b, c), A = QUINTIC, X.swapaxes(1, 2) @ X
    identity = np.diag(np.ones_like(A[0, 0]))
    product = identity / (np.trace(A, axis1=1, axis2=2)[:, None, None] + 1e-36) ** 0.5
    A = product @ A @ product
    for _ in range(ROUNDS):
        P = a * identity + b * A + c * (A @ A)
        product, A = product @ P, P @ A @ P
    return X @ product


class Muon:
    """Takes the place of `training.descend`."""

    def __init__(self, layout: Layout) -> None:
        self.places: dict[tuple[int, int], list[slice]] = {}  # by shape, so that like ones stack
        for name, p in layout.parameters.items():
            if len(p.shape) > 1 and not name.startswith("conv_") and "time" not in name:
                self.places.setdefault((math.prod(p.shape[:-1]), p.shape[-1]), []).append(p.place)

    def __call__(self, state: State, grad: Array, norm: float, lr: float, recipe: Recipe) -> None:
        if not math.isfinite(norm):
            return
        grad, change = clip_gradient(grad, norm, recipe.max_norm), np.zeros_like(grad)
        adam_update(change, grad, state.m, state.v, state.step, lr, recipe.beta2)
        ahead = BETA1 * state.m + (1 - BETA1) * grad  # Nesterov's look-ahead
        for shape, places in self.places.items():
            order = (0, 1, 2) if shape[0] >= shape[1] else (0, 2, 1)
            X = np.stack([ahead[place].reshape(shape) for place in places]).transpose(order)
            steps = -lr * SIZE * math.sqrt(max(shape)) * orthogonalise(X).transpose(order)
            for place, step in zip(places, steps, strict=True):
                change[place] = step.ravel()
        state.params += change
        ema_update(state.ema, state.params, ramped_decay(state.step, recipe.ema_decay))
