"""Attention on the CPU when nothing is saved for a backward pass, which allows two short cuts."""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np

from ..arrays import Array
from .reference import by_head
from .threads import Threads, blocks


def attention_in_blocks(threads: Threads, qkv: Array, heads: int) -> Array:
    """The scores stay in the cache, and the output is normalised in place of them."""
    y = np.empty((*qkv.shape[:-1], qkv.shape[-1] // 3), qkv.dtype)
    (q, k, v), (out,) = by_head(qkv, 3, heads), by_head(y, 1, heads)
    N, _, tokens, d = q.shape
    q, ones = q * d**-0.5, np.ones(tokens, q.dtype)
    longest_q, longest_k = (np.einsum("nhti,nhti->nht", a, a).max() ** 0.5 for a in (q, k))
    tame = longest_q * longest_k < 40  # no score is larger, so exp is safe as it is

    def attend(block: tuple[slice, slice, slice]) -> None:
        p = q[block] @ k[block[:2]].swapaxes(-1, -2)
        if not tame:
            p -= p.max(axis=-1, keepdims=True)
        np.exp(p, out=p)
        np.divide(p @ v[block[:2]], (p @ ones)[..., None], out=out[block])

    cuts = (
        blocks(N, heads * tokens**2),
        blocks(heads, tokens**2),
        blocks(tokens, min(tokens, 512)),
    )
    threads.each(attend, list(product(*cuts)))
    return y


class Folded(NamedTuple):
    """Stands for a dense layer's weight. Its output is these parts side by side; None is x."""

    parts: tuple[tuple[Array, Array] | None, ...]

    def apply(self, dense: Callable[..., Array], x: Array) -> Array:
        outputs = [dense(x, *part) if part else x for part in self.parts]
        return np.concatenate(outputs, axis=-1) if len(outputs) > 1 else outputs[0]


def fold(qkv: Array, qkv_bias: Array, out: Array, out_bias: Array) -> tuple[Folded, Folded]:
    """With one head, the dense layers before and after attention can be merged into half the work.

    q k^T = (x Wq + bq) Wk^T x^T plus a term that softmax ignores, so x itself can be the key.
    Rows of p sum to one, so p (x Wv + bv) Wout + bout = p (x Wv Wout + bv Wout + bout).
    """
    (Wq, Wk, Wv), (bq, _, bv) = np.split(qkv, 3, axis=1), np.split(qkv_bias, 3)
    query, value = (Wq @ Wk.T, bq @ Wk.T), (Wv @ out, bv @ out + out_bias)
    return Folded((query, None, value)), Folded((None,))
