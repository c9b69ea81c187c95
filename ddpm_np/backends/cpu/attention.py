"""Attention on the CPU where there is no backward pass."""

from itertools import product
from typing import Any

import numpy as np

from ...arrays import Array
from ...nn.operations import by_head
from ..threads import blocks, each


def attention_in_blocks(qkv: Array, heads: int) -> Array:
    """The scores stay in the cache, and the output is normalised in place of them."""
    y = np.empty((*qkv.shape[:-1], qkv.shape[-1] // 3), qkv.dtype)
    (q, k, v), (out,) = by_head(qkv, 3, heads), by_head(y, 1, heads)
    N, _, tokens, d = q.shape
    q, ones = q * d**-0.5, np.ones(tokens, q.dtype)
    longest_q, longest_k = (np.einsum("nhti,nhti->nht", a, a).max() ** 0.5 for a in (q, k))

    def attend(block: tuple[slice, slice, slice]) -> None:
        p = q[block] @ k[block[:2]].swapaxes(-1, -2)
        if longest_q * longest_k > 40:  # no score is larger, so below that exp is safe as it is
            p -= p.max(axis=-1, keepdims=True)
        np.exp(p, out=p)
        np.divide(p @ v[block[:2]], (p @ ones)[..., None], out=out[block])

    cuts = blocks(N, heads * tokens**2), blocks(heads, tokens**2), blocks(tokens, min(tokens, 512))
    each(attend, list(product(*cuts)))
    return y


def folded(weights: dict[str, Array]) -> dict[str, Any]:
    """With one head, half the dense work: lists of layers side by side, where None is the input.

    q k^T = (x Wq + bq) Wk^T x^T plus a term that softmax ignores, so x itself can be the key.
    Rows of p sum to one, so p (x Wv + bv) Wout + bout = p (x Wv Wout + bv Wout + bout).
    """
    merged = dict(weights)
    for layer in (name[:-10] for name in weights if name.endswith(".attention.qkv.weight")):
        Wq, Wk, Wv = np.split(weights[layer + "qkv.weight"], 3, axis=1)
        bq, _, bv = np.split(weights[layer + "qkv.bias"], 3)
        Wout, bout = weights[layer + "out.weight"], weights[layer + "out.bias"]
        query, value = (Wq @ Wk.T, bq @ Wk.T), (Wv @ Wout, bv @ Wout + bout)
        merged |= {layer + "qkv.weight": [query, None, value], layer + "out.weight": [None]}
    return merged
