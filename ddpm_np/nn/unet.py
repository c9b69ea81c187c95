"""The paper's U-Net. Feature maps are (H, W, N, C)."""

from dataclasses import dataclass, field

from ..arrays import Array
from ..ops.reference import Geometry, Norm
from .blocks import QUIET, Attention, ResBlock, TimeEmbedding
from .config import UNetConfig
from .layers import Conv, GroupNorm, Pass
from .parameters import Layout


@dataclass
class Level:
    """The blocks at one resolution, and the convolution that leads to the next."""

    size: tuple[int, int]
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
            level, attend = Level(config.map_size(i)), i in config.attention_levels
            for j in range(config.blocks):
                level.blocks.append(ResBlock(layout, f"down.{i}.{j}", c, width, attend, config))
                c = width
                skip_widths.append(c)
            if i < last:
                halve = Geometry(stride=2, pad=config.downsample_padding)
                level.resample = Conv(layout, f"down.{i}.resample", c, c, halve)
                skip_widths.append(c)
            self.down.append(level)

        self.middle = Level(config.map_size(last))
        for j, attend in enumerate([True, False]):
            self.middle.blocks.append(ResBlock(layout, f"middle.{j}", c, c, attend, config))

        self.up: list[Level] = []
        for i, width in reversed(list(enumerate(config.widths))):
            level, attend = Level(config.map_size(i)), i in config.attention_levels
            for j in range(config.blocks + 1):
                c_in = c + skip_widths.pop()
                level.blocks.append(ResBlock(layout, f"up.{i}.{j}", c_in, width, attend, config))
                c = width
            if i > 0:
                level.resample = Conv(layout, f"up.{i}.resample", c, c, Geometry(upsample=True))
            self.up.append(level)

        norm = Norm(config.groups, config.norm_eps, silu=True)
        self.norm_out = GroupNorm(layout, "norm_out", c, norm)
        self.conv_out = Conv(layout, "conv_out", c, config.outputs * config.channels, gain=QUIET)

    def forward(self, run: Pass, x: Array, time: Array, labels: Array = None) -> Array:
        emb = self.time.forward(run, time, labels)
        h = self.conv_in.forward(run, x)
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
                h = block.forward(run, run.ops.concatenate(h, skips.pop()), emb)
            if level.resample:
                h = level.resample.forward(run, h)
        return self.conv_out.forward(run, self.norm_out.forward(run, h))

    def backward(self, run: Pass, dy: Array) -> Array:
        """Adds every parameter's gradient to `run.grads`, and returns dx."""
        dskips, dembs = [], []
        dh, _ = self.conv_out.backward(run, dy)
        dh = self.norm_out.backward(run, dh)
        for level in reversed(self.up):
            if level.resample:
                dh, _ = level.resample.backward(run, dh)
            for block in reversed(level.blocks):
                dboth, demb = block.backward(run, dh)
                dh, dskip = run.ops.concatenate_backward(dboth, run.restore(block))
                dskips.append(dskip)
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
        self.time.backward(run, sum(dembs))  # every block used the one embedding
        return dx

    def attentions(self) -> list[tuple[Attention, tuple[int, int]]]:
        """Every attention layer, with the size of its map."""
        return [
            (block.attention, level.size)
            for level in (*self.down, self.middle, *self.up)
            for block in level.blocks
            if block.attention
        ]

    def convolutions(self) -> list[tuple[Conv, tuple[int, int]]]:
        """Every convolution, with the size of the map that it reads."""
        found = [(conv, self.config.image_size) for conv in (self.conv_in, self.conv_out)]
        for level in (*self.down, self.middle, *self.up):
            convs = [conv for block in level.blocks for conv in (block.conv1, block.conv2)]
            found += [(conv, level.size) for conv in (*convs, level.resample) if conv]
        return found
