"""The paper's U-Net. It takes and gives (N, H, W, C); inside, feature maps are (H, W, N, C)."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..arrays import Array
from .blocks import QUIET, ResBlock, TimeEmbedding
from .config import UNetConfig
from .layers import Conv, NormSilu, Pass
from .operations import Norm
from .parameters import Layout


@dataclass
class Level:
    """The blocks at one resolution, and the convolution that leads to the next."""

    blocks: list[ResBlock] = field(default_factory=list)
    resample: Conv | None = None


class UNet:
    def __init__(self, config: UNetConfig) -> None:
        self.config = config
        self.layout = layout = Layout()
        last = len(config.widths) - 1
        c = config.widths[0]  # the channels of the feature map so far

        self.time = TimeEmbedding(layout, "time", config)
        self.conv_in = Conv(layout, "conv_in", config.channels, c)
        skip_widths = [c]

        self.down: list[Level] = []
        for i, width in enumerate(config.widths):
            level, attend = Level(), i in config.attention_levels
            for j in range(config.blocks):
                level.blocks.append(ResBlock(layout, f"down.{i}.{j}", c, width, attend, config))
                c = width
                skip_widths.append(c)
            if i < last:
                pad = config.downsample_padding
                level.resample = Conv(layout, f"down.{i}.resample", c, c, stride=2, pad=pad)
                skip_widths.append(c)
            self.down.append(level)

        self.middle = Level()
        for j, attend in enumerate([True, False]):
            self.middle.blocks.append(ResBlock(layout, f"middle.{j}", c, c, attend, config))

        self.up: list[Level] = []
        for i, width in reversed(list(enumerate(config.widths))):
            level, attend = Level(), i in config.attention_levels
            for j in range(config.blocks + 1):
                c_in = c + skip_widths.pop()
                level.blocks.append(ResBlock(layout, f"up.{i}.{j}", c_in, width, attend, config))
                c = width
            if i > 0:
                level.resample = Conv(layout, f"up.{i}.resample", c, c, upsample=True)
            self.up.append(level)

        self.norm_silu = NormSilu(layout, "norm_out", c, Norm(config.groups, config.norm_eps))
        self.conv_out = Conv(layout, "conv_out", c, config.outputs * config.channels, gain=QUIET)

    def forward(self, run: Pass, x: Array, t: Array, condition: Array = None) -> Array:
        """t is in 1..T. `condition` is (N, 4 widths[0]), or (N,) labels if the config has any."""
        dtype = run.weights[self.conv_in.bias].dtype
        emb = self.time.forward(run, t - 1, condition)  # the published weights count from 0
        h = self.conv_in.forward(run, to_maps(x, dtype))
        skips = [h]
        for level in self.down:
            for block in level.blocks:
                h = block.forward(run, h, emb)
                skips.append(h)
            if level.resample:
                h = level.resample.forward(run, h)
                skips.append(h)
        for block in self.middle.blocks:
            h = block.forward(run, h, emb)
        for level in self.up:
            for block in level.blocks:
                run.save(block, h.shape[-1])
                h = block.forward(run, np.concatenate([h, skips.pop()], axis=-1), emb)
            if level.resample:
                h = level.resample.forward(run, h)
        return to_images(self.conv_out.forward(run, self.norm_silu.forward(run, h)), dtype)

    def backward(self, run: Pass, dy: Array) -> tuple[Array, Array]:
        """Adds every parameter's gradient to `run.grads`, and returns dx and dcondition."""
        dtype = run.weights[self.conv_in.bias].dtype
        dskips, dembs = [], []
        dh, _ = self.conv_out.backward(run, to_maps(dy, dtype))
        dh = self.norm_silu.backward(run, dh)
        for level in reversed(self.up):
            if level.resample:
                dh, _ = level.resample.backward(run, dh)
            for block in reversed(level.blocks):
                dboth, demb = block.backward(run, dh)
                width = run.restore(block)
                dh = dboth[..., :width].copy()
                dskips.append(dboth[..., width:])
                dembs.append(demb)
        for block in reversed(self.middle.blocks):
            dh, demb = block.backward(run, dh)
            dembs.append(demb)
        for level in reversed(self.down):  # each output went both onwards and into a skip
            if level.resample:
                dh, _ = level.resample.backward(run, dh + dskips.pop())
            for block in reversed(level.blocks):
                dh, demb = block.backward(run, dh + dskips.pop())
                dembs.append(demb)
        dx, _ = self.conv_in.backward(run, dh + dskips.pop())
        dcondition = self.time.backward(run, sum(dembs))  # every block used the one embedding
        return to_images(dx, dtype), dcondition


def to_maps(images: Array, dtype: Any) -> Array:
    return images.transpose(1, 2, 0, 3).astype(dtype, order="C")


def to_images(maps: Array, dtype: Any) -> Array:
    return maps.transpose(2, 0, 1, 3).astype(dtype, order="C")
