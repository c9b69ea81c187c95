"""A request for images: its options, checked, and the denoiser and sampler that they lead to."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from .arrays import Array
from .classes import label_of
from .extensions.guidance import Output, guided
from .extensions.interpolation import blend, blending_time
from .extensions.restore import Correction, blocks, corrected, keeping_means, keeping_pixels
from .forward import from_pixels, to_pixels
from .io.errors import require, require_int, require_number
from .io.given import read_image, read_mask, read_small_image
from .io.settings import MAX_BATCH, MAX_SEED
from .memory import require_room
from .rng import Random
from .samplers import choose_route
from .sampling import Denoiser, Estimate

if TYPE_CHECKING:
    from .model import Model

DEFAULT_SAMPLES = 16
MAX_SAMPLES = 10**7
MAX_GUIDANCE = 100
HOLE_COLOUR = np.array([255, 0, 255], np.uint8)
GIVES_NAN = "the model gives NaN; on a GPU try --precision fp32, or else train it with a lower --lr"
Watcher = Callable[[int, Array, Array], object]  # (t, x_t, the estimate of x_0), on the device


class Request:
    """Making one checks the options; `generate` does the work."""

    output: Output
    labels: Array = None  # of each image
    period = 1  # after this many images the classes come round again
    x_T: Array = None
    ends: list[Array] | None = None  # of an interpolation
    correct: Correction | None = None
    before: Array = None  # a picture of what is to be restored, (H, W, 3)

    def __init__(
        self,
        model: "Model",
        num_samples: int | None = None,
        *,
        seed: int = 0,
        batch_size: int | None = None,
        noise: Array = None,
        class_: str | int | None = None,
        guidance: float = 1,
        interpolate: Any = None,
        inpaint: Any = None,
        mask: Any = None,
        upscale: Any = None,
        **route: Any,
    ) -> None:
        self.model, self.seed = model, seed
        self.route = choose_route(model.diffusion, inpainting=inpaint is not None, **route)
        self.batch = model.network.full_batch() if batch_size is None else batch_size
        if noise is not None:
            self.start_from(np.asarray(noise))
        default = DEFAULT_SAMPLES if noise is None else len(noise)
        self.count = default if num_samples is None else num_samples
        require_int("--num-samples", self.count, 1, MAX_SAMPLES if noise is None else default)
        require_int("--seed", seed, 0, MAX_SEED)
        require_int("--batch-size", self.batch, 1, MAX_BATCH)
        self.choose_classes(class_, guidance)
        at_once = min(self.batch, self.count) * (1 if guidance == 1 else 2)
        require_room(model.network, at_once, training=False)

        given = sum(image is not None for image in (interpolate, inpaint, upscale))
        require(given < 2, "give only one of --interpolate, --inpaint and --upscale")
        require((inpaint is None) == (mask is None), "--inpaint and --mask go together")
        if interpolate is not None:
            self.interpolate(interpolate)
        if inpaint is not None:
            self.inpaint(inpaint, mask)
        if upscale is not None:
            self.upscale(upscale)
        require(self.correct or not self.route.repeats, "--resample is for --inpaint and --upscale")

    def start_from(self, noise: Array) -> None:
        shape = self.model.image_shape
        fits = noise.shape[1:] == shape and noise.dtype.kind == "f" and len(noise)
        wanted = f"--noise must be floats of N x {' x '.join(map(str, shape))}"
        require(fits, f"{wanted}, not {noise.dtype} of {noise.shape}")
        require(np.isfinite(noise).all(), "--noise holds NaN or infinite values")
        self.x_T = noise

    def choose_classes(self, class_: str | int | None, guidance: float) -> None:
        model, self.output = self.model, self.model.output
        names, labels = model.class_names, model.network.config.labels
        require_number("--guidance", guidance, 0, MAX_GUIDANCE)
        if guidance != 1:
            any_class = label_of(None, names, labels)
            self.output = guided(model.xp, model.output, float(guidance), any_class)
        if class_ is not None:
            self.labels = np.full(self.count, label_of(class_, names, labels))
        elif names:
            self.labels, self.period = np.arange(self.count) % len(names), len(names)

    def interpolate(self, ends: Any) -> None:
        require(self.x_T is None, "--interpolate starts from its two images; leave out --noise")
        require(len(ends) == 2, "interpolate takes two images")
        self.ends = [read_image(end, self.model.image_shape) for end in ends]
        start, times = blending_time(self.model.abar), self.route.times
        self.route = self.route._replace(times=[start, *(t for t in times if t < start)])
        if self.period > 1:  # a path must not change class at every image
            self.labels, self.period = (
                self.model.ops.to_host(self.model.labels(None, self.count)),
                1,
            )

    def inpaint(self, image: Any, mask: Any) -> None:
        xp, shape = self.model.xp, self.model.image_shape
        known, hole = read_image(image, shape), read_mask(mask, image, shape[:2])
        self.correct = keeping_pixels(xp, from_pixels(xp.asarray(known)), xp.asarray(hole))
        self.before = np.where(hole, HOLE_COLOUR, known)

    def upscale(self, image: Any) -> None:
        xp, (H, W, _) = self.model.xp, self.model.image_shape
        small = read_small_image(image, self.model.image_shape)
        self.correct = keeping_means(xp, from_pixels(xp.asarray(small)), (H, W))
        rows, columns = blocks(small.shape[0], H).argmax(0), blocks(small.shape[1], W).argmax(0)
        self.before = np.broadcast_to(small[rows][:, columns], (H, W, 3))

    def batches(self, size: int) -> Iterator[range]:
        return (range(self.count)[start : start + size] for start in range(0, self.count, size))

    def denoiser(self, indices: range) -> Denoiser:
        model, xp, abar = self.model, self.model.xp, self.model.abar
        labels = None if self.labels is None else xp.asarray(self.labels[indices])

        def denoise(x_t: Array, t: int) -> Estimate:
            output = self.output(x_t, xp.full(len(x_t), t, np.int64), labels)
            return model.estimate(x_t, output, abar[t], abar[t - 1], self.route.variance)

        return corrected(denoise, self.correct) if self.correct else denoise

    def generate(self, indices: range, watch: Watcher = lambda *_: None) -> Array:
        model, xp, times = self.model, self.model.xp, self.route.times
        denoise = self.denoiser(indices)
        # Images on a path share their noise, so that only the blend differs between them.
        random = Random.for_images(xp, self.seed, indices if self.ends is None else range(1))

        def noise(t: int) -> Array:
            return random.fork(t).normal(*model.image_shape)

        def watched(x_t: Array, t: int) -> Estimate:
            estimate = denoise(x_t, t)
            watch(t, x_t, estimate.x_0)
            return estimate

        if self.ends is not None:
            a, b = (from_pixels(xp.asarray(end)) for end in self.ends)
            shares = np.array(indices, np.float32) / max(1, self.count - 1)
            x = blend(a, b, xp.asarray(shares), noise(0), model.abar[times[0]])
        elif self.x_T is not None:
            x = xp.asarray(self.x_T[indices].astype(np.float32))
        else:
            x = noise(0)
        path = self.route.sampler(watched, x, model.abar, times, noise)
        x_0 = model.ops.to_host(deque(path, maxlen=1)[0])
        require(np.isfinite(x_0).all(), GIVES_NAN)
        return to_pixels(x_0)
