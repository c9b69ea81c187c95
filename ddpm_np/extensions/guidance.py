"""Classifier-free guidance (Ho and Salimans 2022, arXiv 2207.12598).

One network learns each class and, under one extra label that means "any class", all of them.
"""

from typing import Any

import numpy as np

from ..arrays import Array
from ..nn.layers import Pass
from ..rng import Random
from ..training import CONDITION, Batch

LABEL_DROPOUT = 0.1


def drop_labels(batch: Batch, any_class: int) -> Batch:
    """[Guidance Alg. 1]: now and then an image's class is withheld."""
    dropped = Random(batch.keys).fork(CONDITION).chance(LABEL_DROPOUT)
    return batch._replace(condition=np.where(dropped, any_class, batch.condition))


class Guided:
    """[Guidance Eq. 6], whose w is weight - 1: exaggerate what knowing the class changes."""

    def __init__(self, network: Any, weight: float, any_class: int) -> None:
        self.network, self.weight, self.any_class = network, weight, any_class

    def forward(self, run: Pass, x_t: Array, t: Array, labels: Array) -> Array:
        pairs = (x_t, x_t), (t, t), (labels, np.full_like(labels, self.any_class))
        told, untold = np.split(self.network.forward(run, *map(np.concatenate, pairs)), 2)
        change = told - untold
        change[..., x_t.shape[-1] :] = 0  # a learned variance is not exaggerated
        return told + (self.weight - 1) * change
