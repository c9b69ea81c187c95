"""With one head and no backward pass, attention's two dense layers merge into half the work."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...arrays import Array


class Folded(NamedTuple):
    """Stands for a dense layer's weight. Its output is these parts side by side; None is x."""

    parts: tuple[tuple[Array, Array] | None, ...]

    def apply(self, dense: Callable[..., Array], x: Array) -> Array:
        outputs = [dense(x, *part) if part else x for part in self.parts]
        return np.concatenate(outputs, axis=-1) if len(outputs) > 1 else outputs[0]


def folded(weights: dict[str, Array]) -> dict[str, Any]:
    """q k^T = (x Wq + bq) Wk^T x^T plus a term that softmax ignores, so x itself can be the key.

    Rows of p sum to one, so p (x Wv + bv) Wout + bout = p (x Wv Wout + bv Wout + bout).
    """
    merged = {}
    for layer in (name[:-10] for name in weights if name.endswith(".attention.qkv.weight")):
        Wq, Wk, Wv = np.split(weights[layer + "qkv.weight"], 3, axis=1)
        bq, _, bv = np.split(weights[layer + "qkv.bias"], 3)
        Wout, bout = weights[layer + "out.weight"], weights[layer + "out.bias"]
        query, value = (Wq @ Wk.T, bq @ Wk.T), (Wv @ Wout, bv @ Wout + bout)
        merged[layer + "qkv.weight"] = Folded((query, None, value))
        merged[layer + "out.weight"] = Folded((None,))
    return weights | merged
