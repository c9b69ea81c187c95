"""A trained model: the network's weights and the diffusion that they reverse."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..arrays import Array
from ..backends.backend import Backend, Weights, Work
from ..extensions.targets import TARGETS, AsEps, coefficients
from ..forward import from_pixels
from ..io.datasets import load_data
from ..io.errors import require, require_choice
from ..io.settings import Diffusion, validate_size
from ..nn.config import UNetConfig
from ..nn.unet import UNet
from .options import EDITING, SAMPLING, SEED, taking
from .request import Request, batches, label_of


def as_eps(network: Any, diffusion: Diffusion, backend: Backend) -> Any:
    require_choice("--predict", diffusion.target, TARGETS)
    if diffusion.target == "eps":
        return network
    a, b = backend.to_device(coefficients(diffusion.target, diffusion.alpha_bars()))
    return AsEps(network, a, b)


class Model:
    def __init__(self, config: UNetConfig, diffusion: Diffusion, params: Array, backend: Backend):
        self.unet, self.diffusion, self.backend = UNet(config), diffusion, backend
        self.abar: list[float] = diffusion.alpha_bars().tolist()
        self.image_shape = (*config.image_size, config.channels)
        self.num_parameters, self.class_names = self.unet.layout.size, list(diffusion.class_names)
        self.raw = SimpleNamespace(forward=backend.recorded(self.unet.forward))
        self.network = as_eps(self.raw, diffusion, backend)
        self._params = backend.to_device(params)
        self._weights = Weights(self.unet, self._params)

    def __repr__(self) -> str:
        classes = f", {len(self.class_names)} classes" if self.class_names else ""
        images = f"{'x'.join(map(str, self.image_shape))} images{classes}"
        how = f"T = {self.diffusion.timesteps}, predicts {self.diffusion.predict}"
        return f"<DDPM of {images}: {self.num_parameters:,} parameters, {how}, {self.backend.name}>"

    @property
    def params(self) -> Array:
        """The flat weights. A change, by assignment or in place, counts from the next call on."""
        if self._params is self._weights.params:
            self._params = self._params.copy()
        return self._params

    @params.setter
    def params(self, params: Array) -> None:
        require(np.shape(params) == self._params.shape, f"params must be {self._params.shape}")
        self._params = self.backend.xp.asarray(params, np.float32)

    def map(self, work: Work, *arrays: Array, progress: Callable[..., Any] | None = None) -> Array:
        """work(run, rows of each of the arrays), shared out; its results joined, on the host."""
        lent = self._params is not self._weights.params
        if lent and not (self._params == self._weights.params).all():
            self._weights = Weights(self.unet, self._params.copy())
        results = self.backend.map(work, self._weights, arrays, None, progress)
        return np.concatenate([self.backend.to_host(result) for result in results])

    def full_batch(self) -> int:
        """The batch size that gives each worker one full shard."""
        return self.backend.threads * self.backend.shard_size(self.unet, training=False)

    def labels(self, class_: Any, count: int) -> Array:
        """The labels of `count` images; None if the model has no classes."""
        if class_ is None and not self.class_names:
            return None
        require(np.shape(class_) in ((), (count,)), f"class_ must be one class or {count}")
        names, labels = self.class_names, self.unet.config.labels
        found = [label_of(wanted, names, labels) for wanted in np.atleast_1d(class_)]
        return np.full(count, found, np.int64)

    def predict(self, x_t: Array, t: int | Array, class_: Any = None) -> Array:
        """eps, or what --predict named, for x_t (N, H, W, C) at t in 1..T: one t, or one an image.

        `class_` too is one name or index, or one an image. A learned variance doubles C.
        """
        x_t, t, T = np.asarray(x_t, np.float32), np.asarray(t), self.diffusion.timesteps
        fits = x_t.ndim == 4 and len(x_t) and x_t.shape[3] == self.image_shape[2]
        require(fits, f"x_t must be N x H x W x {self.image_shape[2]}, not {x_t.shape}")
        validate_size((x_t.shape[1], x_t.shape[2]), len(self.unet.config.widths))
        require(t.shape in ((), (len(x_t),)), f"t must be one time or {len(x_t)}, not {t.shape}")
        require(np.isin(t, np.arange(1, T + 1)).all(), f"t must be whole numbers from 1 to {T}")
        forward = (self.network if self.diffusion.skip else self.raw).forward
        t, labels = np.full(len(x_t), t, np.int64), self.labels(class_, len(x_t))
        return self.map(forward, x_t, t, labels).astype(np.float32, copy=False)

    @taking(*SAMPLING, *EDITING, SEED)
    def sample(self, num_samples: int | None = None, **options: Any) -> Array:
        """New images, uint8 (N, H, W, C). The keywords mirror the flags of sample.py.

        `noise` is x_T, (N, H, W, C). Where a flag takes an image file, an array will do too.
        """
        request = Request(self, options | {"num_samples": num_samples})
        return np.concatenate([request.generate(b) for b in batches(request.count, request.batch)])

    @taking(*(option for option in SAMPLING if option.name in ("steps", "spacing", "class_")))
    def invert(self, images: Any, steps: int | None = None, **options: Any) -> Array:
        """The `noise` from which sampler="ddim", with the same other keywords, gives `images` back.

        They are anything that `load_data` takes. Without `class_`, classes take turns, as there.
        """
        pixels = load_data(images, self.image_shape[:2], self.image_shape[2]).images
        request = Request(self, options | {"num_samples": len(pixels), "steps": steps})
        return self.map(request.route.up, from_pixels(pixels), request.labels).astype(np.float32)
