"""Every layer, every block and the whole network, at small and awkward sizes."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ddpm_np.arrays import Array
from ddpm_np.backends.backend import Backend, Weights
from ddpm_np.nn.blocks import Attention, ResBlock
from ddpm_np.nn.config import UNetConfig
from ddpm_np.nn.gradient_check import gradient_errors, random_weights
from ddpm_np.nn.layers import Conv, Dense, GroupNorm, NormSilu
from ddpm_np.nn.operations import Norm, Ops
from ddpm_np.nn.parameters import Layout
from ddpm_np.nn.unet import UNet
from ddpm_np.rng import Random

ODD = UNetConfig((8, 12), 3, (8, 12), blocks=1, attention_levels=(1,), groups=2, dropout=0.2)


class Case(NamedTuple):
    name: str
    layer: Any
    layout: Layout
    inputs: list[Array]
    images: int

    def gradient_error(self, ops: Ops) -> float:
        """Against finite differences, in float64."""
        random = Random.for_images(0, range(self.images))
        errors = gradient_errors(self.layer, self.layout, *self.inputs, ops=ops, random=random)
        return float(np.max(list(errors.values())))

    def results(self, backend: Backend, dtype: Any) -> dict[str, Array]:
        flat = np.concatenate([*random_weights(self.layout).values()], None, dtype=dtype)
        params = backend.to_device(flat)
        run = backend.begin(Weights(self, params), np.zeros_like(params), self.images)
        run.random = Random(backend.to_device(Random.for_images(0, range(self.images)).keys))
        inputs = [x.astype(dtype) if x.dtype.kind == "f" else x for x in self.inputs]
        y = self.layer.forward(run, *map(backend.to_device, inputs))
        dy = np.random.default_rng(1).normal(size=y.shape).astype(y.dtype)
        dinputs = self.layer.backward(run, backend.to_device(dy))
        names = [f"input {i}" for i, x in enumerate(inputs) if x.dtype.kind == "f"]
        results = {"output": y} | run.grads
        results |= zip(names, dinputs if isinstance(dinputs, tuple) else [dinputs], strict=False)
        return {name: backend.to_host(x) for name, x in results.items()}

    def difference(self, backend: Backend) -> float:
        """The worst relative error, in the output or a gradient, against the float64 reference."""
        found, expected = self.results(backend, np.float32), self.results(Backend(), np.float64)
        return float(np.max([abs(found[n] - e).max() / abs(e).max() for n, e in expected.items()]))


def case(name: str, kind: Any, shapes: list[Any], *args: Any, **options: Any) -> Case:
    layout, rng = Layout(), np.random.default_rng(0)
    layer = kind(layout, "layer", shapes[0][3], *args, **options)
    return Case(name, layer, layout, [rng.normal(size=shape) for shape in shapes], shapes[0][2])


def conv_case(name: str, x: tuple[int, ...], c_out: int, **geometry: Any) -> Case:
    return case(f"convolution, {name}", Conv, [x, (x[2], c_out)], c_out, **geometry)


def unet_case(name: str, config: UNetConfig, N: int) -> Case:
    unet, rng, rows = UNet(config), np.random.default_rng(0), np.arange(N)
    x = rng.normal(size=(N, *config.image_size, config.channels))
    condition = rows % 2 if config.labels else rng.normal(size=(N, 4 * config.widths[0]))
    return Case(name, unet, unet.layout, [x, 1 + 331 * rows, condition], N)


def all_cases() -> Iterator[Case]:
    yield case("dense", Dense, [(3, 2, 3, 5)], 7)
    yield conv_case("one channel", (5, 3, 1, 1), 7)
    yield conv_case("2x2 tiles", (2, 2, 9, 33), 17)
    yield conv_case("4x4 tiles", (11, 15, 3, 17), 13)
    yield conv_case("6x6 tiles", (12, 18, 2, 17), 13)
    yield conv_case("7x7 tiles", (14, 21, 2, 17), 13)
    yield conv_case("8x4 tiles", (16, 16, 3, 17), 13)
    yield conv_case("upsampling", (5, 7, 3, 11), 9, upsample=True)
    yield conv_case("upsampling, 6x6 tiles", (6, 9, 3, 11), 9, upsample=True)
    for pad in (0, 1):
        yield conv_case(f"stride 2, padding {pad}", (6, 10, 3, 5), 7, stride=2, pad=pad)
    yield case("GroupNorm", GroupNorm, [(5, 3, 2, 15)], Norm(3, 1e-5))
    for rate in (0, 0.3):
        yield case(
            f"GroupNorm, SiLU, dropout {rate}", NormSilu, [(5, 3, 2, 15)], Norm(3, 1e-5), rate
        )
    for size in (12, 4):
        config = replace(ODD, attention_head_dim=size)
        yield case(f"attention, heads of {size}", Attention, [(3, 5, 2, 12)], config)
    for name, C, attend in (("", 12, False), (", shortcut, attention", 10, True)):
        yield case(f"residual block{name}", ResBlock, [(7, 8, 3, C), (3, 32)], 12, attend, ODD)
    yield unet_case("U-Net, with classes", replace(ODD, labels=3), 3)
    other = replace(ODD, channels=1, widths=(8, 8, 16), downsample_padding=1, attention_head_dim=4)
    yield unet_case("U-Net, three levels, one grey image", other, 1)
    # Sizes at which the CPU cuts its work into pieces, and a GPU fills many blocks of threads.
    yield conv_case("wide", (16, 16, 4, 128), 128)
    yield conv_case("many images", (16, 16, 32, 64), 32)
    yield case("GroupNorm, a large map", NormSilu, [(48, 40, 2, 24)], Norm(4, 1e-5), 0.3)
