"""The layers that have parameters. Their arithmetic is in ops/reference.py.

A layer holds names, not arrays. All that belongs to one call is in its `Pass`, so threads can
share a network. The gradient of the loss by `foo` is `dfoo`.
"""

from dataclasses import dataclass, field
from typing import Any

from ..arrays import Array
from ..ops.reference import SAME, Dropout, Geometry, Norm, Ops
from ..rng import Random
from .parameters import Layout, glorot


@dataclass
class Pass:
    """One trip through the network, and back if there are `grads` to add to."""

    ops: Ops
    weights: dict[str, Any]  # by name, in the form that `ops` computes with
    grads: dict[str, Array] | None = None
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
        one_hot = (run.restore(self)[:, None] == run.ops.xp.arange(len(weight))).astype(dy.dtype)
        run.add_grad(self.weight, run.ops.dense_backward(dy, one_hot, weight)[1])


class Conv:
    """A 3x3 convolution, plus a `shift` (N, C) for each image, plus a `residual` feature map."""

    def __init__(
        self,
        layout: Layout,
        name: str,
        c_in: int,
        c_out: int,
        geometry: Geometry = SAME,
        gain: float = 1,
    ) -> None:
        spread = gain * glorot(9 * c_in, 9 * c_out)
        self.weight = layout.add(f"{name}.weight", (3, 3, c_in, c_out), 0, spread)
        self.bias = layout.add(f"{name}.bias", (c_out,))
        self.geometry = geometry

    def forward(self, run: Pass, x: Array, shift: Array = None, residual: Array = None) -> Array:
        bias = run.weights[self.bias] if shift is None else run.weights[self.bias] + shift
        y, saved = run.ops.conv(x, run.weights[self.weight], bias, residual, self.geometry)
        run.save(self, saved)
        return y

    def backward(self, run: Pass, dy: Array) -> tuple[Array, Array]:
        """Returns dx and dshift. The residual was only added, so its gradient is dy itself."""
        weight = run.weights[self.weight]
        dx, dweight, dshift = run.ops.conv_backward(dy, run.restore(self), weight, self.geometry)
        run.add_grad(self.weight, dweight)
        run.add_grad(self.bias, dshift.sum(axis=0))
        return dx, dshift


class GroupNorm:
    """GroupNorm, and the SiLU and the dropout that may follow it."""

    def __init__(
        self, layout: Layout, name: str, channels: int, norm: Norm, dropout: float = 0
    ) -> None:
        self.gamma = layout.add(f"{name}.weight", (channels,), mean=1)
        self.beta = layout.add(f"{name}.bias", (channels,))
        self.norm, self.dropout = norm, dropout
        self.label = len(layout.parameters)  # gives each layer dropout masks of its own

    def forward(self, run: Pass, x: Array) -> Array:
        gamma, beta = run.weights[self.gamma], run.weights[self.beta]
        dropout = None
        if self.dropout and run.random is not None:
            dropout = Dropout(self.dropout, run.random, self.label)
        y, saved = run.ops.group_norm(x, gamma, beta, self.norm, dropout, run.grads is not None)
        run.save(self, saved)
        return y

    def backward(self, run: Pass, dy: Array, plus: Array = None) -> Array:
        """Returns dx, `plus` the gradient that reaches x by another path."""
        gamma, saved = run.weights[self.gamma], run.restore(self)
        dx, dgamma, dbeta = run.ops.group_norm_backward(dy, saved, gamma, self.norm, plus)
        run.add_grad(self.gamma, dgamma)
        run.add_grad(self.beta, dbeta)
        return dx
