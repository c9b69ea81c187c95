"""The layers that have parameters. Their arithmetic is in operations.py.

A layer holds names, not arrays. All that belongs to one call is in its `Pass`.
The gradient of the loss by `foo` is `dfoo`.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..arrays import Array
from ..rng import Random
from .operations import Dropout, Geometry, Norm, Ops
from .parameters import Layout, glorot


@dataclass
class Pass:
    """One trip through the network, and back if there are `grads` to add to."""

    weights: dict[str, Array]
    grads: dict[str, Array] | None = None
    ops: Ops = field(default_factory=Ops)
    random: Random | None = None  # for dropout
    saved: dict[object, Any] = field(default_factory=dict)

    def save(self, layer: object, activations: Any) -> None:
        if self.grads is not None:
            self.saved[layer] = activations

    def restore(self, layer: object) -> Any:
        return self.saved.pop(layer)

    def add_grad(self, name: str, grad: Array) -> None:
        assert self.grads is not None
        self.grads[name] += grad


class Dense:
    """x @ weight + bias over the last axis. On a feature map, that is a 1x1 convolution."""

    def __init__(self, layout: Layout, name: str, c_in: int, c_out: int, gain: float = 1) -> None:
        self.weight = layout.add(f"{name}.weight", (c_in, c_out), 0, gain * glorot(c_in, c_out))
        self.bias = layout.add(f"{name}.bias", (c_out,))

    def forward(self, run: Pass, x: Array) -> Array:
        run.save(self, x)
        return run.ops.dense(x, run.weights[self.weight], run.weights[self.bias])

    def backward(self, run: Pass, dy: Array) -> Array:
        dx, dweight, dbias = run.ops.dense_backward(dy, run.restore(self), run.weights[self.weight])
        run.add_grad(self.weight, dweight)
        run.add_grad(self.bias, dbias)
        return dx


class Embedding:
    """A learned vector for each label: a dense layer without bias, on one-hot inputs."""

    def __init__(self, layout: Layout, name: str, labels: int, width: int) -> None:
        self.weight = layout.add(f"{name}.weight", (labels, width), 0, 1)

    def forward(self, run: Pass, labels: Array) -> Array:
        run.save(self, labels)
        return run.weights[self.weight][labels]

    def backward(self, run: Pass, dy: Array) -> None:
        weight = run.weights[self.weight]
        one_hot = (run.restore(self)[:, None] == np.arange(len(weight), like=dy)).astype(dy.dtype)
        run.add_grad(self.weight, run.ops.dense_backward(dy, one_hot, weight)[1])


class Conv:
    """A 3x3 convolution, plus a `shift` (N, C) for each image."""

    def __init__(
        self, layout: Layout, name: str, c_in: int, c_out: int, gain: float = 1, **geometry: Any
    ) -> None:
        spread = gain * glorot(9 * c_in, 9 * c_out)
        self.weight = layout.add(f"{name}.weight", (3, 3, c_in, c_out), 0, spread)
        self.bias = layout.add(f"{name}.bias", (c_out,))
        self.geometry = Geometry(**geometry)

    def forward(self, run: Pass, x: Array, shift: Array = None) -> Array:
        bias = run.weights[self.bias] if shift is None else run.weights[self.bias] + shift
        y, saved = run.ops.conv(x, run.weights[self.weight], bias, self.geometry)
        run.save(self, saved)
        return y

    def backward(self, run: Pass, dy: Array) -> tuple[Array, Array]:
        """Returns dx and dshift."""
        weight = run.weights[self.weight]
        dx, dweight, dshift = run.ops.conv_backward(dy, run.restore(self), weight, self.geometry)
        run.add_grad(self.weight, dweight)
        run.add_grad(self.bias, dshift.sum(axis=0))
        return dx, dshift


class GroupNorm:
    def __init__(self, layout: Layout, name: str, channels: int, norm: Norm) -> None:
        self.gamma = layout.add(f"{name}.weight", (channels,), mean=1)
        self.beta = layout.add(f"{name}.bias", (channels,))
        self.norm = norm

    def forward(self, run: Pass, x: Array) -> Array:
        y, saved = run.ops.group_norm(x, run.weights[self.gamma], run.weights[self.beta], self.norm)
        run.save(self, saved)
        return y

    def backward(self, run: Pass, dy: Array) -> Array:
        dx, dgamma, dbeta = run.ops.group_norm_backward(dy, run.restore(self))
        run.add_grad(self.gamma, dgamma)
        run.add_grad(self.beta, dbeta)
        return dx


class NormSilu(GroupNorm):
    """GroupNorm, then SiLU, then in training a `dropout` of this share of the values."""

    def __init__(self, layout: Layout, name: str, channels: int, norm: Norm, dropout: float = 0):
        super().__init__(layout, name, channels, norm)
        self.rate, self.label = dropout, len(layout.parameters)  # each layer has masks of its own

    def forward(self, run: Pass, x: Array) -> Array:
        gamma, beta = run.weights[self.gamma], run.weights[self.beta]
        dropout = Dropout(self.rate, run.random, self.label) if self.rate and run.random else None
        y, saved = run.ops.norm_silu_dropout(x, gamma, beta, self.norm, dropout)
        run.save(self, saved)
        return y

    def backward(self, run: Pass, dy: Array) -> Array:
        dx, dgamma, dbeta = run.ops.norm_silu_dropout_backward(dy, run.restore(self))
        run.add_grad(self.gamma, dgamma)
        run.add_grad(self.beta, dbeta)
        return dx
