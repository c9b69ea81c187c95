"""The U-Net's building blocks. Each `backward` is its `forward` read from the bottom up."""

import math

import numpy as np

from ..arrays import Array
from .config import UNetConfig
from .layers import Conv, Dense, Embedding, GroupNorm, NormSilu, Pass
from .operations import Norm
from .parameters import Layout

QUIET = 1e-5  # the gain of a branch's last layer, so that each block starts as the identity


class TimeEmbedding:
    """Sines and cosines of the time through two dense layers, each followed by SiLU."""

    def __init__(self, layout: Layout, name: str, config: UNetConfig) -> None:
        width = config.widths[0]
        self.config = config
        self.dense1 = Dense(layout, f"{name}.dense1", width, 4 * width)
        self.dense2 = Dense(layout, f"{name}.dense2", 4 * width, 4 * width)
        self.label = config.labels and Embedding(layout, f"{name}.label", config.labels, 4 * width)

    def frequencies(self, like: Array) -> Array:
        half = self.config.widths[0] // 2
        return 10_000.0 ** -(np.arange(half, like=like) / (half - self.config.freq_shift))

    def sinusoids(self, run: Pass, time: Array) -> Array:
        angles = time[:, None] * self.frequencies(like=time)  # (N, widths[0] / 2)
        waves = [np.sin(angles), np.cos(angles)]
        features = np.concatenate(waves[::-1] if self.config.flip_sin_to_cos else waves, axis=1)
        return features.astype(run.weights[self.dense1.bias].dtype)

    def forward(self, run: Pass, time: Array, condition: Array = None) -> Array:
        h1 = self.dense1.forward(run, self.sinusoids(run, time))
        h2 = self.dense2.forward(run, run.ops.silu(h1))
        if condition is not None:
            h2 += self.label.forward(run, condition) if self.label else condition
        run.save(self, (h1, h2))
        return run.ops.silu(h2)  # every block wants SiLU of the embedding, so it is taken once

    def backward(self, run: Pass, demb: Array) -> Array:
        h1, h2 = run.restore(self)
        dh2 = run.ops.silu_backward(demb, h2)
        if self.label:
            self.label.backward(run, dh2)
        dh1 = run.ops.silu_backward(self.dense2.backward(run, dh2), h1)
        self.dense1.backward(run, dh1)
        return dh2  # the condition was only added, so this is its gradient too


class Attention:
    """Self-attention between all positions of a feature map, added to its input."""

    def __init__(self, layout: Layout, name: str, C: int, config: UNetConfig) -> None:
        self.heads = C // (config.attention_head_dim or C)
        self.norm = GroupNorm(layout, f"{name}.norm", C, Norm(config.groups, config.norm_eps))
        # Three layers side by side. The gain gives each the spread that it would have alone.
        self.qkv = Dense(layout, f"{name}.qkv", C, 3 * C, gain=math.sqrt(2))
        self.out = Dense(layout, f"{name}.out", C, C, gain=QUIET)

    def forward(self, run: Pass, x: Array) -> Array:
        qkv = self.qkv.forward(run, self.norm.forward(run, x))
        h, saved = run.ops.attention(qkv, self.heads)
        run.save(self, saved)
        return self.out.forward(run, h) + x

    def backward(self, run: Pass, dy: Array) -> Array:
        dh = self.out.backward(run, dy)
        dqkv = run.ops.attention_backward(dh, run.restore(self), self.heads)
        return self.norm.backward(run, self.qkv.backward(run, dqkv)) + dy


class ResBlock:
    """Two convolutions added to the input, told the time in between; then perhaps attention."""

    def __init__(
        self, layout: Layout, name: str, c_in: int, c_out: int, attend: bool, config: UNetConfig
    ) -> None:
        norm = Norm(config.groups, config.norm_eps)
        self.norm_silu = NormSilu(layout, f"{name}.norm1", c_in, norm)
        self.conv1 = Conv(layout, f"{name}.conv1", c_in, c_out)
        self.time = Dense(layout, f"{name}.time", 4 * config.widths[0], c_out)
        self.norm_silu_dropout = NormSilu(layout, f"{name}.norm2", c_out, norm, config.dropout)
        self.conv2 = Conv(layout, f"{name}.conv2", c_out, c_out, gain=QUIET)
        self.shortcut = Dense(layout, f"{name}.shortcut", c_in, c_out) if c_in != c_out else None
        self.attention = Attention(layout, f"{name}.attention", c_out, config) if attend else None

    def forward(self, run: Pass, x: Array, emb: Array) -> Array:
        h = self.norm_silu.forward(run, x)
        h = self.conv1.forward(run, h, shift=self.time.forward(run, emb))
        h = self.norm_silu_dropout.forward(run, h)
        y = self.conv2.forward(run, h)
        y += self.shortcut.forward(run, x) if self.shortcut else x
        return self.attention.forward(run, y) if self.attention else y

    def backward(self, run: Pass, dy: Array) -> tuple[Array, Array]:
        """Returns dx and demb."""
        dy = self.attention.backward(run, dy) if self.attention else dy
        dh, _ = self.conv2.backward(run, dy)
        dh = self.norm_silu_dropout.backward(run, dh)
        dh, dshift = self.conv1.backward(run, dh)
        dx = self.norm_silu.backward(run, dh)
        dx += self.shortcut.backward(run, dy) if self.shortcut else dy  # x was used twice
        return dx, self.time.backward(run, dshift)
