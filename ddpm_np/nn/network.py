"""The U-Net as the diffusion code sees it: (N, H, W, C) batches of any size, and t in 1..T.

A batch goes through in shards. That bounds memory, and a backend may run them side by side.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..arrays import Array
from ..ops.reference import Ops
from ..rng import Random
from .config import UNetConfig
from .layers import Pass
from .unet import UNet

# (the output for some rows of the batch, those rows) -> (each row's loss, its gradient)
Loss = Callable[[Array, slice], tuple[Array, Array]]


@dataclass(frozen=True)
class Inputs:
    """What the network is given, one row for each image."""

    x_t: Array
    t: Array
    random: Random | None = None  # for dropout
    labels: Array = None

    def __len__(self) -> int:
        return len(self.x_t)

    def __getitem__(self, rows: slice) -> "Inputs":
        return Inputs(*(None if part is None else part[rows] for part in vars(self).values()))


class Network:
    def __init__(self, config: UNetConfig, ops: Ops) -> None:
        self.config, self.ops = config, ops
        self.unet = UNet(config)
        self.layout = self.unet.layout
        self.convolutions = self.unet.convolutions()
        # The size of one image's work: what the convolutions read, and attention's scores.
        self.scores = [layer.heads * math.prod(size) ** 2 for layer, size in self.unet.attentions()]
        self.activations = sum(self.scores) // 4 + sum(
            math.prod(size) * self.layout.parameters[conv.weight].shape[2]
            for conv, size in self.convolutions
        )

    def full_batch(self) -> int:
        """The batch size that gives each worker one full shard."""
        return self.ops.workers * self.ops.shard_size(self.activations)

    def prepare(self, params: Array, batch: int, training: bool = False) -> dict[str, Any]:
        """The weights by name, in the form that the backend wants for a batch of this size."""
        weights = self.layout.views(params)
        images = self.ops.shards(batch, self.activations)[0][0].stop
        convs = {conv.weight: (conv.geometry, (*size, images)) for conv, size in self.convolutions}
        weights = self.ops.prepare(weights, convs, training)
        if not training:
            single = [layer for layer, _ in self.unet.attentions() if layer.heads == 1]
            names = [(a.qkv.weight, a.qkv.bias, a.out.weight, a.out.bias) for a in single]
            self.ops.fold_attention(weights, names)
        return weights

    def forward(self, run: Pass, inputs: Inputs) -> Array:
        # Published weights count time from 0, so this one place passes t - 1.
        x = self.ops.to_maps(inputs.x_t)
        return self.ops.to_images(self.unet.forward(run, x, inputs.t - 1, inputs.labels))

    def predict(self, weights: Any, inputs: Inputs) -> Array:
        def work(shards: list[slice]) -> list[Array]:
            return [self.forward(Pass(self.ops, weights), inputs[rows]) for rows in shards]

        outputs = self.ops.map(work, self.ops.shards(len(inputs), self.activations))
        return self.ops.xp.concatenate([output for share in outputs for output in share])

    def gradient(self, params: Array, inputs: Inputs, loss: Loss) -> tuple[Array, Array]:
        """The loss averaged over the batch, and its gradient by the flat `params`."""
        ops, batch = self.ops, len(inputs)
        weights = self.prepare(params, batch, training=True)

        def work(shards: list[slice]) -> tuple[Array, Array]:
            total, grad = 0.0, ops.xp.zeros_like(params)  # `zeros` is slower to add to at first
            for rows in shards:
                run = Pass(ops, weights, self.layout.views(grad), inputs[rows].random)
                losses, doutput = loss(self.forward(run, inputs[rows]), rows)
                self.unet.backward(run, ops.to_images_backward(doutput / batch))
                total += losses.sum() / batch
            return total, grad

        totals, grads = zip(*ops.map(work, ops.shards(batch, self.activations)), strict=True)
        return sum(totals), ops.sum_gradients(grads)
