"""Half of a one-headed attention layer's dense work, done once before sampling.

q k^T = (x Wq + bq) Wk^T x^T plus a term that softmax ignores, so x itself can be the key.
Rows of p sum to one, so p (x Wv + bv) Wout + bout = p (x Wv Wout + bv Wout + bout).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..arrays import Array


class Folded(NamedTuple):
    """Stands for a dense layer's weight. Its output is these parts side by side; None is x."""

    parts: tuple[tuple[Array, Array] | None, ...]

    def apply(self, dense: Callable[..., Array], x: Array) -> Array:
        outputs = [dense(x, *part) if part else x for part in self.parts]
        return np.concatenate(outputs, axis=-1) if len(outputs) > 1 else outputs[0]


def fold(qkv: Array, qkv_bias: Array, out: Array, out_bias: Array) -> tuple[Folded, Folded]:
    """What takes the place of the layers before and after the attention."""
    (Wq, Wk, Wv), (bq, _, bv) = np.split(qkv, 3, axis=1), np.split(qkv_bias, 3)
    query, value = (Wq @ Wk.T, bq @ Wk.T), (Wv @ out, bv @ out + out_bias)
    return Folded((query, None, value)), Folded((None,))
