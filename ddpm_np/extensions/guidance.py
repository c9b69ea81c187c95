"""Classifier-free guidance (Ho and Salimans 2022, arXiv 2207.12598).

One network learns each class and, under one extra label that means "any class", all of them.
"""

from collections.abc import Callable
from typing import Any

from ..arrays import Array
from ..rng import Random
from ..training import Labeller

LABEL_DROPOUT = 0.1
Output = Callable[[Array, Array, Array], Array]  # (x_t, t, labels) -> the network's output


def with_label_dropout(xp: Any, labels: Array, any_class: int) -> Labeller:
    """[Guidance Alg. 1]: now and then an image's class is withheld."""
    labels = xp.asarray(labels)

    def label(chosen: Array, random: Random) -> Array:
        return xp.where(random.chance(LABEL_DROPOUT), any_class, labels[chosen])

    return label


def guided(xp: Any, output: Output, weight: float, any_class: int) -> Output:
    """[Guidance Eq. 6], whose w is weight - 1: exaggerate what knowing the class changes."""

    def guided_output(x_t: Array, t: Array, labels: Array) -> Array:
        pairs = (x_t, x_t), (t, t), (labels, xp.full_like(labels, any_class))
        told, untold = xp.split(output(*map(xp.concatenate, pairs)), 2)
        change = told - untold
        change[..., x_t.shape[-1] :] = 0  # a learned variance is not exaggerated
        return told + (weight - 1) * change

    return guided_output
