"""A trained model: the network's weights and the diffusion that they reverse."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .arrays import Array
from .classes import label_of
from .extensions.learned_variance import largeness_of
from .extensions.targets import TARGETS
from .io.errors import require
from .io.settings import LARGENESS, Diffusion, validate_size
from .nn.network import Inputs, Network
from .request import Request
from .sampling import Estimate


class Model:
    def __init__(self, network: Network, diffusion: Diffusion, params: Array) -> None:
        self.network, self.diffusion = network, diffusion
        self.ops, self.xp = network.ops, network.ops.xp
        self.params = self.xp.asarray(params)
        self.abar: list[float] = diffusion.alpha_bars().tolist()
        self.image_shape = (*network.config.image_size, network.config.channels)
        self._prepared: dict[tuple[int, ...], Callable[..., Array]] = {}

    @property
    def num_parameters(self) -> int:
        return self.network.layout.size

    @property
    def class_names(self) -> list[str]:
        return list(self.diffusion.class_names)

    def predict(self, x_t: Array, t: int | Array, class_: Any = None) -> Array:
        """The network's raw output for x_t (N, H, W, C) at t in 1..T: one t, or one an image.

        `class_` too is one name or index, or one an image. A learned variance doubles C.
        """
        x_t, t, T = np.asarray(x_t, np.float32), np.asarray(t), self.diffusion.timesteps
        require(
            x_t.ndim == 4 and len(x_t) and x_t.shape[3] == self.image_shape[2],
            f"x_t must be N x H x W x {self.image_shape[2]}, not {x_t.shape}",
        )
        validate_size((x_t.shape[1], x_t.shape[2]), len(self.network.config.widths))
        require(t.shape in ((), (len(x_t),)), f"t must be one time or {len(x_t)}, not {t.shape}")
        require(np.isin(t, np.arange(1, T + 1)).all(), f"t must be whole numbers from 1 to {T}")
        times = self.xp.asarray(np.full(len(x_t), t, np.int64))
        output = self.output(self.xp.asarray(x_t), times, self.labels(class_, len(x_t)))
        return np.ascontiguousarray(self.ops.to_host(output))

    def labels(self, class_: Any, count: int) -> Array:
        """On the device, the labels of `count` images; None if the model has no classes."""
        if class_ is None and not self.class_names:
            return None
        require(np.shape(class_) in ((), (count,)), f"class_ must be one class or {count}")
        names, labels = self.class_names, self.network.config.labels
        found = [label_of(wanted, names, labels) for wanted in np.atleast_1d(class_)]
        return self.xp.asarray(np.full(count, found, np.int64))

    def output(self, x_t: Array, t: Array, labels: Array = None) -> Array:
        """`predict` on the device's arrays. Weights are prepared once for a run of equal calls."""
        if x_t.shape not in self._prepared:
            self._prepared.clear()
            network, weights = self.network, self.network.prepare(self.params, len(x_t))
            self._prepared[x_t.shape] = self.ops.replayable(
                lambda x_t, t, labels: network.predict(weights, Inputs(x_t, t, labels=labels))
            )
        return self._prepared[x_t.shape](x_t, t, labels)

    def estimate(
        self, x_t: Array, output: Array, abar_t: Array, abar_s: Array, variance: str
    ) -> Estimate:
        """What the network's output stands for."""
        C, limit = x_t.shape[-1], self.diffusion.clip
        x_0 = TARGETS[self.diffusion.predict].to_x_0(x_t, output[..., :C], abar_t, abar_s)
        largeness = largeness_of(output[..., C:]) if variance == "learned" else LARGENESS[variance]
        return Estimate(x_0 if limit is None else x_0.clip(-limit, limit), largeness)

    def sample(self, num_samples: int | None = None, **options: Any) -> Array:
        """New images, uint8 (N, H, W, C). The keywords mirror the flags of sample.py.

        steps, sampler, spacing, eta, variance and resample choose the route. `noise` is x_T,
        (N, H, W, C). `inpaint`, `mask` and `upscale` are each an image file or array, and
        `interpolate` is two. There are also class_, guidance, seed and batch_size.
        """
        request = Request(self, num_samples, **options)
        return np.concatenate([request.generate(batch) for batch in request.batches(request.batch)])
