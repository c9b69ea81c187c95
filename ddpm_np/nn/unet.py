"""The paper's U-Net. It takes and gives (N, H, W, C); inside, feature maps are (H, W, N, C)."""

from typing import Any

import numpy as np

from ..arrays import Array
from .blocks import QUIET, ResBlock, TimeEmbedding
from .config import UNetConfig
from .layers import Conv, NormSilu, Pass
from .operations import Norm
from .parameters import Layout


class Resample(Conv):
    """The convolution from one level to the next. It is called as a block is, but has no time."""

    def forward(self, run: Pass, x: Array, emb: Array = None) -> Array:
        return super().forward(run, x)

    def backward(self, run: Pass, dy: Array) -> tuple[Array, Array]:
        return super().backward(run, dy)[0], 0


class UNet:
    def __init__(self, config: UNetConfig) -> None:
        self.config, self.layout = config, (layout := Layout())
        c, pad = config.widths[0], config.downsample_padding  # c counts the map's channels so far
        levels = [(i, width, i in config.attention_levels) for i, width in enumerate(config.widths)]
        self.time = TimeEmbedding(layout, "time", config)
        self.conv_in = Conv(layout, "conv_in", config.channels, c)
        self.down, self.up, skip_widths = list[Any](), list[Any](), [c]
        for i, width, attend in levels:
            for j in range(config.blocks):
                self.down.append(ResBlock(layout, f"down.{i}.{j}", c, width, attend, config))
                skip_widths.append(c := width)
            if i < len(levels) - 1:
                self.down.append(Resample(layout, f"down.{i}.resample", c, c, stride=2, pad=pad))
                skip_widths.append(c)
        self.middle = [ResBlock(layout, f"middle.{j}", c, c, j == 0, config) for j in range(2)]
        for i, width, attend in reversed(levels):
            for j in range(config.blocks + 1):
                c_in, c = c + skip_widths.pop(), width
                self.up.append(ResBlock(layout, f"up.{i}.{j}", c_in, c, attend, config))
            if i > 0:
                self.up.append(Resample(layout, f"up.{i}.resample", c, c, upsample=True))
        self.norm_silu = NormSilu(layout, "norm_out", c, Norm(config.groups, config.norm_eps))
        self.conv_out = Conv(layout, "conv_out", c, config.outputs * config.channels, gain=QUIET)

    def forward(self, run: Pass, x: Array, t: Array, condition: Array = None) -> Array:
        """t is in 1..T. `condition` is (N, 4 widths[0]), or (N,) labels if the config has any."""
        dtype = run.weights[self.conv_in.bias].dtype
        emb = self.time.forward(run, t - 1, condition)  # the published weights count from 0
        h = self.conv_in.forward(run, to_maps(x, dtype))
        skips = [h]
        for block in self.down:
            h = block.forward(run, h, emb)
            skips.append(h)
        for block in self.middle:
            h = block.forward(run, h, emb)
        for block in self.up:
            if isinstance(block, ResBlock):
                run.save(block, h.shape[-1])
                h = np.concatenate([h, skips.pop()], axis=-1)
            h = block.forward(run, h, emb)
        return to_images(self.conv_out.forward(run, self.norm_silu.forward(run, h)), dtype)

    def backward(self, run: Pass, dy: Array) -> tuple[Array, Array]:
        """Adds every parameter's gradient to `run.grads`, and returns dx and dcondition."""
        dtype, dskips, demb = run.weights[self.conv_in.bias].dtype, [], {}
        dh, _ = self.conv_out.backward(run, to_maps(dy, dtype))
        dh = self.norm_silu.backward(run, dh)
        for block in reversed(self.up):
            dh, demb[block] = block.backward(run, dh)
            if isinstance(block, ResBlock):
                width = run.restore(block)
                dskips.append(dh[..., width:])
                dh = dh[..., :width].copy()
        for block in reversed(self.middle):
            dh, demb[block] = block.backward(run, dh)
        for block in reversed(self.down):  # each output went both onwards and into a skip
            dh, demb[block] = block.backward(run, dh + dskips.pop())
        dx, _ = self.conv_in.backward(run, dh + dskips.pop())
        dcondition = self.time.backward(run, sum(demb.values()))  # all used the one embedding
        return to_images(dx, dtype), dcondition


def to_maps(images: Array, dtype: Any) -> Array:
    return images.transpose(1, 2, 0, 3).astype(dtype, order="C")


def to_images(maps: Array, dtype: Any) -> Array:
    return maps.transpose(2, 0, 1, 3).astype(dtype, order="C")
