"""Each operation of the network in plain array code, followed by its derivative.

This is the specification that faster backends are tested against. It runs on NumPy and on CuPy.
Feature maps are (H, W, N, C). A forward pass returns its result and what its backward pass needs.
docs/backward.md derives the gradients.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise, product
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..arrays import Array
from ..rng import Random

Item = TypeVar("Item")
Result = TypeVar("Result")


class Geometry(NamedTuple):
    """How a 3x3 convolution meets its input. The bottom and right always get a line of zeros."""

    stride: int = 1
    pad: int = 1  # lines of zeros at the top and left
    upsample: bool = False  # first repeat each pixel 2x2 times


SAME = Geometry()


class Norm(NamedTuple):
    groups: int
    eps: float
    silu: bool


class Dropout(NamedTuple):
    rate: float
    random: Random
    label: int

    def kept(self, shape: tuple[int, ...]) -> Array:
        H, W, _, C = shape
        return ~self.random.fork(self.label).chance(self.rate, H, W, C).transpose(1, 2, 0, 3)


# By weight name: a convolution's geometry, and the (H, W, N) of the maps that it will read.
ConvInputs = dict[str, tuple[Geometry, tuple[int, int, int]]]


class Ops:
    """The plain backend. A fast one overrides an operation's forward and backward together."""

    name = "reference"
    workers = 1
    shard_images = 32  # at most this many images in a shard,
    shard_values = 2**25  # and at most this many values of work
    least_values = 2**21  # with less work each, more workers would only wait for the interpreter

    def __init__(self, xp: Any = np) -> None:
        self.xp = xp

    # ---- Layers

    def dense(self, x: Array, weight: Array, bias: Array) -> Array:
        return (rows(x) @ weight).reshape(*x.shape[:-1], -1) + bias

    def dense_backward(self, dy: Array, x: Array, weight: Array) -> tuple[Array, Array, Array]:
        dx = (rows(dy) @ weight.T).reshape(x.shape)
        return dx, rows(x).T @ rows(dy), self.column_sums(rows(dy))

    def conv(
        self, x: Array, weight: Any, bias: Array, residual: Array | None, geometry: Geometry
    ) -> tuple[Array, Any]:
        """A dense layer on each pixel's 3x3 neighbourhood. `bias` is (C,) or (N, C)."""
        if geometry.upsample:
            x = x.repeat(2, axis=0).repeat(2, axis=1)
        (H, W, N, C), pad = x.shape, geometry.pad
        padded = self.xp.zeros((pad + H + 1, pad + W + 1, N, C), x.dtype)
        padded[pad:-1, pad:-1] = x
        patches = self.xp.concatenate(windows(padded, geometry.stride), axis=-1)  # (H, W, N, 9 C)
        y = self.dense(patches, rows(weight), bias)
        return y if residual is None else y + residual, padded

    def conv_backward(
        self, dy: Array, padded: Any, weight: Any, geometry: Geometry
    ) -> tuple[Array, Array, Array]:
        """Returns dx, dweight, and dbias for each image."""
        patches = self.xp.concatenate(windows(padded, geometry.stride), axis=-1)
        dpatches, dweight, _ = self.dense_backward(dy, patches, rows(weight))
        dpadded, parts = self.xp.zeros_like(padded), self.xp.split(dpatches, 9, axis=-1)
        for dwindow, part in zip(windows(dpadded, geometry.stride), parts, strict=True):
            dwindow += part  # a pixel is in nine windows
        dx = dpadded[geometry.pad : -1, geometry.pad : -1]
        if geometry.upsample:
            dx = dx[::2, ::2] + dx[::2, 1::2] + dx[1::2, ::2] + dx[1::2, 1::2]
        return dx, dweight.reshape(weight.shape), self.pixel_sums(dy)

    def silu(self, z: Array) -> Array:
        return z * self.sigmoid(z)

    def silu_backward(self, dy: Array, z: Array) -> Array:
        s = self.sigmoid(z)
        return dy * s * (1 + z * (1 - s))

    def sigmoid(self, z: Array) -> Array:
        return 0.5 + 0.5 * self.xp.tanh(0.5 * z)  # unlike 1 / (1 + exp(-z)), it cannot overflow

    def group_norm(
        self, x: Array, gamma: Array, beta: Array, norm: Norm, dropout: Dropout | None, save: bool
    ) -> tuple[Array, Any]:
        """Give each group of channels in each image mean 0 and variance 1; then SiLU, dropout."""
        centred = x - self.group_mean(x, norm.groups)
        inv_std = (self.group_mean(centred * centred, norm.groups) + norm.eps) ** -0.5
        x_hat = centred * inv_std
        z = x_hat * gamma + beta
        y = self.silu(z) if norm.silu else z
        mask = dropout.kept(x.shape).astype(x.dtype) / (1 - dropout.rate) if dropout else 1
        return y * mask, (x_hat, inv_std, z, mask) if save else None

    def group_norm_backward(
        self, dy: Array, saved: Any, gamma: Array, norm: Norm, plus: Array | None = None
    ) -> tuple[Array, Array, Array]:
        x_hat, inv_std, z, mask = saved
        dz = self.silu_backward(dy * mask, z) if norm.silu else dy * mask
        dx_hat = dz * gamma
        # Moving one x also moves its group's mean and variance, which takes these two parts away.
        via_mean = self.group_mean(dx_hat, norm.groups)
        via_variance = self.group_mean(dx_hat * x_hat, norm.groups) * x_hat
        dx = (dx_hat - via_mean - via_variance) * inv_std + (0 if plus is None else plus)
        return dx, self.column_sums(rows(dz * x_hat)), self.column_sums(rows(dz))

    def attention(self, qkv: Array, heads: int, save: bool = True) -> tuple[Array, Any]:
        """softmax(q k^T / sqrt(d)) v for each image and head, with the pixels as tokens."""
        y = self.xp.empty((*qkv.shape[:-1], qkv.shape[-1] // 3), qkv.dtype)
        (q, k, v), (out,) = by_head(qkv, 3, heads), by_head(y, 1, heads)  # (N, heads, H W, d)
        p = (q * q.shape[-1] ** -0.5) @ k.swapaxes(-1, -2)
        p -= p.max(axis=-1, keepdims=True)  # softmax does not change, and exp cannot overflow
        self.xp.exp(p, out=p)
        p /= p.sum(axis=-1, keepdims=True)
        out[...] = p @ v
        return y, (qkv, p)

    def attention_backward(self, dy: Array, saved: Any, heads: int) -> Array:
        qkv, p = saved
        dqkv = self.xp.empty_like(qkv)
        (q, k, v), (dq, dk, dv) = by_head(qkv, 3, heads), by_head(dqkv, 3, heads)
        (dout,) = by_head(dy, 1, heads)
        dv[...] = p.swapaxes(-1, -2) @ dout
        dp = dout @ v.swapaxes(-1, -2)
        dscores = p * (dp - (dp * p).sum(axis=-1, keepdims=True)) * q.shape[-1] ** -0.5
        dq[...] = dscores @ k
        dk[...] = dscores.swapaxes(-1, -2) @ q
        return dqkv

    def concatenate(self, h: Array, skip: Array) -> Array:
        return self.xp.concatenate([h, skip], axis=-1)

    def concatenate_backward(self, dy: Array, h_channels: int) -> tuple[Array, Array]:
        return dy[..., :h_channels].copy(), dy[..., h_channels:]

    # ---- Sums. A product with ones is far quicker than sum(axis=0), in NumPy and in CuPy.

    def column_sums(self, matrix: Array) -> Array:
        return self.xp.ones(len(matrix), matrix.dtype) @ matrix

    def pixel_sums(self, x: Array) -> Array:
        H, W, N, C = x.shape
        return self.column_sums(x.reshape(H * W, N * C)).reshape(N, C)

    def group_mean(self, x: Array, groups: int) -> Array:
        """(N, C): for each channel, the mean of its group over the image."""
        return mean_by_group(self.pixel_sums(x) / math.prod(x.shape[:2]), groups)

    # ---- The way into and out of the network

    def to_maps(self, images: Array) -> Array:
        return self.xp.ascontiguousarray(images.transpose(1, 2, 0, 3))

    def to_images(self, maps: Array) -> Array:
        return maps.transpose(2, 0, 1, 3)

    def to_images_backward(self, dimages: Array) -> Array:
        return self.to_maps(dimages)

    def to_host(self, array: Array) -> Array:
        return array if self.xp is np else self.xp.asnumpy(array)

    # ---- The maths ends here. The rest are the places where a fast backend steps in.

    def prepare(self, weights: dict[str, Array], convs: ConvInputs, training: bool) -> Any:
        """Fast backends transform the weights here, once for many calls."""
        return weights

    def fold_attention(self, weights: dict[str, Any], layers: Sequence[Sequence[str]]) -> None:
        """Without training, one-headed layers' (qkv, out) weights and biases may be merged."""

    def shard_size(self, values_per_image: int) -> int:
        return max(1, min(self.shard_values // values_per_image, self.shard_images))

    def shards(self, batch: int, values_per_image: int) -> list[list[slice]]:
        """For each worker, its rows of the batch, in even pieces that fit in memory."""
        workers = min(self.workers, batch, max(1, batch * values_per_image // self.least_values))
        each = math.ceil(batch / workers / self.shard_size(values_per_image))
        count = min(workers * each, batch)
        edges = [math.ceil(batch * i / count) for i in range(count + 1)]
        pieces = [slice(*pair) for pair in pairwise(edges)]
        return [pieces[count * i // workers : count * (i + 1) // workers] for i in range(workers)]

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        return [function(item) for item in items]

    def replayable(self, function: Callable[..., Result]) -> Callable[..., Result]:
        """Marks a function that does the same work on every call, which a GPU can record once."""
        return function

    def elementwise(
        self, update: Callable[..., None], vectors: Sequence[Array], *args: Any
    ) -> None:
        """Run an in-place `update` of flat vectors, in which no element depends on another."""
        update(vectors, *args)

    def sum_gradients(self, grads: Sequence[Array]) -> Array:
        if len(grads) > 1:
            self.elementwise(add_to_first, grads)
        return grads[0]

    def norm(self, vector: Array) -> Array:
        return math.sqrt(vector @ vector)


def rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def windows(padded: Array, stride: int) -> list[Array]:
    """Nine views: what each tap of a 3x3 filter sees as the filter moves over the map."""
    H, W = padded.shape[0] - 2, padded.shape[1] - 2
    return [padded[i : i + H : stride, j : j + W : stride] for i, j in product(range(3), repeat=2)]


def mean_by_group(values: Array, groups: int) -> Array:
    """Replace each of (N, C) values by the mean of its group of channels."""
    N, C = values.shape
    size = C // groups
    return (values.reshape(N, groups, size).sum(axis=2) / size).repeat(size, axis=1)


def by_head(x: Array, parts: int, heads: int) -> Array:
    """View (H, W, N, parts x heads x d) as (parts, N, heads, H W, d)."""
    H, W, N, _ = x.shape
    return x.reshape(H * W, N, parts, heads, -1).transpose(2, 1, 3, 0, 4)


def add_to_first(vectors: Sequence[Array]) -> None:
    total = vectors[0]
    for vector in vectors[1:]:
        total += vector
