"""Each operation of the network in plain array code, followed by its derivative.

This is the specification: faster code runs only while it agrees with it.
Feature maps are (H, W, N, C). A forward pass returns its result and what its backward pass needs.
docs/backward.md derives the gradients.
"""

import math
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from ..arrays import Array
from ..rng import Random

Gradients = tuple[Array, Array, Array]  # by an operation's input and by its two parameters


class Geometry(NamedTuple):
    """How a 3x3 convolution meets its input. The bottom and right always get a line of zeros."""

    stride: int = 1
    pad: int = 1  # lines of zeros at the top and left
    upsample: bool = False  # first repeat each pixel 2x2 times


class Norm(NamedTuple):
    groups: int
    eps: float


class Dropout(NamedTuple):
    rate: float
    random: Random
    label: int

    def kept(self, shape: tuple[int, ...]) -> Array:
        H, W, _, C = shape
        return ~self.random.fork(self.label).chance(self.rate, H, W, C).transpose(1, 2, 0, 3)


class Ops:
    """The plain operations. A `Pass` carries them to the layers."""

    def dense(self, x: Array, weight: Array, bias: Array) -> Array:
        return (rows(x) @ weight).reshape(*x.shape[:-1], -1) + bias

    def dense_backward(self, dy: Array, x: Array, weight: Array) -> Gradients:
        dx = (rows(dy) @ weight.T).reshape(x.shape)
        return dx, rows(x).T @ rows(dy), self.column_sums(rows(dy))

    def conv(self, x: Array, weight: Array, bias: Array, geometry: Geometry) -> tuple[Array, Any]:
        """A dense layer on each pixel's 3x3 neighbourhood. `bias` is (C,) or (N, C)."""
        if geometry.upsample:
            x = x.repeat(2, axis=0).repeat(2, axis=1)
        (H, W, N, C), pad = x.shape, geometry.pad
        padded = np.zeros((pad + H + 1, pad + W + 1, N, C), x.dtype, like=x)
        padded[pad:-1, pad:-1] = x
        patches = np.concatenate(windows(padded, geometry.stride), axis=-1)  # (H, W, N, 9 C)
        return self.dense(patches, rows(weight), bias), padded

    def conv_backward(self, dy: Array, padded: Any, weight: Array, geometry: Geometry) -> Gradients:
        """Returns dx, dweight, and dbias for each image."""
        patches = np.concatenate(windows(padded, geometry.stride), axis=-1)
        dpatches, dweight, _ = self.dense_backward(dy, patches, rows(weight))
        dpadded, parts = np.zeros_like(padded), np.split(dpatches, 9, axis=-1)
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
        return 0.5 + 0.5 * np.tanh(0.5 * z)  # unlike 1 / (1 + exp(-z)), it cannot overflow

    def dropout(self, x: Array, dropout: Dropout | None) -> tuple[Array, Any]:
        """Zero some values, and enlarge the others so that the mean stays."""
        mask = dropout.kept(x.shape).astype(x.dtype) / (1 - dropout.rate) if dropout else 1
        return x * mask, mask

    def dropout_backward(self, dy: Array, mask: Any) -> Array:
        return dy * mask

    def group_norm(self, x: Array, gamma: Array, beta: Array, norm: Norm) -> tuple[Array, Any]:
        """Give each group of channels in each image mean 0 and variance 1; then scale and shift."""
        centred = x - self.group_mean(x, norm.groups)
        inv_std = (self.group_mean(centred * centred, norm.groups) + norm.eps) ** -0.5
        x_hat = centred * inv_std
        return x_hat * gamma + beta, (x_hat, inv_std, gamma, norm.groups)

    def group_norm_backward(self, dz: Array, saved: Any) -> Gradients:
        x_hat, inv_std, gamma, groups = saved
        dx_hat = dz * gamma
        # Moving one x also moves its group's mean and variance, which takes these two parts away.
        via_mean = self.group_mean(dx_hat, groups)
        via_variance = self.group_mean(dx_hat * x_hat, groups) * x_hat
        dx = (dx_hat - via_mean - via_variance) * inv_std
        return dx, self.column_sums(rows(dz * x_hat)), self.column_sums(rows(dz))

    def norm_silu_dropout(
        self, x: Array, gamma: Array, beta: Array, norm: Norm, dropout: Dropout | None
    ) -> tuple[Array, Any]:
        z, statistics = self.group_norm(x, gamma, beta, norm)
        y, mask = self.dropout(self.silu(z), dropout)
        return y, (statistics, z, mask)

    def norm_silu_dropout_backward(self, dy: Array, saved: Any) -> Gradients:
        statistics, z, mask = saved
        dz = self.silu_backward(self.dropout_backward(dy, mask), z)
        return self.group_norm_backward(dz, statistics)

    def attention(self, qkv: Array, heads: int) -> tuple[Array, Any]:
        """softmax(q k^T / sqrt(d)) v for each image and head, with the pixels as tokens."""
        y = np.empty_like(qkv, shape=(*qkv.shape[:-1], qkv.shape[-1] // 3), order="C")
        (q, k, v), (out,) = by_head(qkv, 3, heads), by_head(y, 1, heads)  # (N, heads, H W, d)
        p = (q * q.shape[-1] ** -0.5) @ k.swapaxes(-1, -2)
        p -= p.max(axis=-1, keepdims=True)  # softmax does not change, and exp cannot overflow
        np.exp(p, out=p)
        p /= p.sum(axis=-1, keepdims=True)
        out[...] = p @ v
        return y, (qkv, p)

    def attention_backward(self, dy: Array, saved: Any, heads: int) -> Array:
        qkv, p = saved
        dqkv = np.empty_like(qkv)
        (q, k, v), (dq, dk, dv) = by_head(qkv, 3, heads), by_head(dqkv, 3, heads)
        (dout,) = by_head(dy, 1, heads)
        dv[...] = p.swapaxes(-1, -2) @ dout
        dp = dout @ v.swapaxes(-1, -2)
        dscores = p * (dp - (dp * p).sum(axis=-1, keepdims=True)) * q.shape[-1] ** -0.5
        dq[...] = dscores @ k
        dk[...] = dscores.swapaxes(-1, -2) @ q
        return dqkv

    # ---- Sums. A product with ones is far quicker than sum(axis=0), in NumPy and in CuPy.

    def column_sums(self, matrix: Array) -> Array:
        return np.ones_like(matrix, shape=len(matrix)) @ matrix

    def pixel_sums(self, x: Array) -> Array:
        H, W, N, C = x.shape
        return self.column_sums(x.reshape(H * W, N * C)).reshape(N, C)

    def group_mean(self, x: Array, groups: int) -> Array:
        """(N, C): for each channel, the mean of its group over the image."""
        N, size = x.shape[2], x.shape[3] // groups
        sums = self.pixel_sums(x).reshape(N, groups, size).sum(axis=2)
        return (sums / (size * math.prod(x.shape[:2]))).repeat(size, axis=1)


def rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def windows(padded: Array, stride: int) -> list[Array]:
    """Nine views: what each tap of a 3x3 filter sees as the filter moves over the map."""
    H, W = padded.shape[0] - 2, padded.shape[1] - 2
    return [padded[i : i + H : stride, j : j + W : stride] for i, j in product(range(3), repeat=2)]


def by_head(x: Array, parts: int, heads: int) -> Array:
    """View (H, W, N, parts x heads x d) as (parts, N, heads, H W, d)."""
    H, W, N, _ = x.shape
    return x.reshape(H * W, N, parts, heads, -1).transpose(2, 1, 3, 0, 4)
