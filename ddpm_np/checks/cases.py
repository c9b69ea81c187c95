"""Every layer, every block and the whole network, at small and awkward sizes."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ..arrays import Array
from ..nn.blocks import Attention, ResBlock, TimeEmbedding
from ..nn.config import UNetConfig
from ..nn.layers import Conv, Dense, GroupNorm, Pass
from ..nn.parameters import Layout
from ..nn.unet import UNet
from ..ops.reference import ConvInputs, Geometry, Norm

Shape = tuple[int, ...]
TINY = UNetConfig((8, 12), 3, (8, 12), blocks=1, attention_levels=(1,), groups=2, dropout=0.2)


class Case(NamedTuple):
    """forward(run, *inputs) gives y. backward(run, dy) gives the gradients of those inputs."""

    name: str
    layout: Layout
    inputs: list[Shape]
    forward: Callable[..., Array]
    backward: Callable[[Pass, Array], Any]
    convs: ConvInputs


def layer_case(name: str, make: Callable[[Layout, str], Any], *inputs: Shape) -> Case:
    layout = Layout()
    layer = make(layout, "layer")
    H, W, N = (*inputs[0], 1)[:3]
    parts = (part for part in (layer, *vars(layer).values()) if isinstance(part, Conv))
    convs = {conv.weight: (conv.geometry, (H, W, N)) for conv in parts}
    return Case(name, layout, list(inputs), layer.forward, layer.backward, convs)


def conv_case(name: str, geometry: Geometry, x: Shape, c_out: int) -> Case:
    make = partial(Conv, c_in=x[3], c_out=c_out, geometry=geometry)
    return layer_case(f"convolution, {name}", make, x, (x[2], c_out))


def time_case(name: str, config: UNetConfig) -> Case:
    layout = Layout()
    layer = TimeEmbedding(layout, "time", config)

    def forward(run: Pass) -> Array:
        return layer.forward(run, run.ops.xp.arange(3) * 499, run.ops.xp.arange(3) % 2)

    def backward(run: Pass, dy: Array) -> tuple[()]:
        layer.backward(run, dy)
        return ()

    return Case(name, layout, [], forward, backward, {})


def unet_case(name: str, config: UNetConfig, batch: int) -> Case:
    unet = UNet(config)

    def forward(run: Pass, x: Array) -> Array:
        return unet.forward(run, x, run.ops.xp.arange(batch) * 331)

    convs = {conv.weight: (conv.geometry, (*size, batch)) for conv, size in unet.convolutions()}
    shape = (*config.image_size, batch, config.channels)
    return Case(name, unet.layout, [shape], forward, unet.backward, convs)


def all_cases() -> Iterator[Case]:
    yield layer_case("dense", partial(Dense, c_in=5, c_out=7), (3, 2, 3, 5))
    yield conv_case("one channel", Geometry(), (5, 3, 1, 1), 7)
    yield conv_case("2x2 tiles", Geometry(), (2, 2, 9, 33), 17)
    yield conv_case("4x4 tiles", Geometry(), (11, 15, 3, 17), 13)
    yield conv_case("6x6 tiles", Geometry(), (12, 18, 2, 17), 13)
    yield conv_case("7x7 tiles", Geometry(), (14, 21, 2, 17), 13)
    yield conv_case("8x4 tiles", Geometry(), (16, 16, 3, 17), 13)
    yield conv_case("upsampling", Geometry(upsample=True), (5, 7, 3, 11), 9)
    yield conv_case("upsampling, 6x6 tiles", Geometry(upsample=True), (6, 9, 3, 11), 9)
    for pad in (0, 1):
        yield conv_case(f"stride 2, padding {pad}", Geometry(2, pad), (6, 10, 3, 5), 7)
    for name, silu, dropout in (
        ("", False, 0),
        (", SiLU", True, 0),
        (", SiLU, dropout", True, 0.3),
    ):
        make = partial(GroupNorm, channels=15, norm=Norm(3, 1e-5, silu), dropout=dropout)
        yield layer_case(f"GroupNorm{name}", make, (5, 3, 2, 15))
    yield time_case("time embedding", TINY)
    yield time_case("time and class embedding", replace(TINY, labels=3))
    for heads in (1, 3):
        config = replace(TINY, attention_head_dim=12 // heads)
        attention = partial(Attention, channels=12, config=config)
        yield layer_case(f"attention, {heads} head{'s' * (heads > 1)}", attention, (3, 5, 2, 12))
    for name, c_in, attend in (("", 12, False), (", shortcut, attention", 10, True)):
        block = partial(ResBlock, c_in=c_in, c_out=12, attend=attend, config=TINY)
        yield layer_case(f"residual block{name}", block, (7, 8, 3, c_in), (3, 32))
    yield unet_case("U-Net", TINY, batch=3)
    other = replace(TINY, channels=1, widths=(8, 8, 16), downsample_padding=1, attention_head_dim=4)
    yield unet_case("U-Net, three levels, one grey image", other, batch=1)


def cpu_cases() -> Iterator[Case]:
    """Also the sizes at which the CPU cuts its work into pieces."""
    yield from all_cases()
    yield conv_case("in panels", Geometry(), (16, 16, 8, 256), 128)
    yield conv_case("in bands", Geometry(), (70, 64, 3, 24), 8)
    yield conv_case("upsampling, in bands", Geometry(upsample=True), (61, 64, 3, 24), 8)
    norm = partial(GroupNorm, channels=24, norm=Norm(4, 1e-5, True), dropout=0.3)
    yield layer_case("GroupNorm, pixels abreast", norm, (48, 40, 2, 24))


def large_cases() -> Iterator[Case]:
    """Aligned sizes that fill many thread blocks, for which a GPU takes other paths."""
    yield conv_case("128 channels", Geometry(), (16, 16, 32, 128), 64)
    config = UNetConfig()
    block = partial(ResBlock, c_in=64, c_out=128, attend=True, config=config)
    yield layer_case("residual block, 128 channels", block, (16, 16, 2, 64), (2, 512))
