"""A request for images: how many, of which classes, and from what they start."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..arrays import Array
from ..extensions.editing import blending_time, noised_blend
from ..extensions.guidance import Guided
from ..extensions.restore import covering, keeping_means, keeping_pixels
from ..forward import from_pixels, to_pixels
from ..io.errors import UserError, require
from ..io.given import read_image, read_mask, read_noise, read_small_image
from ..rng import Random
from .memory import require_room
from .route import Route

DEFAULT_SAMPLES = 16
STARTS = "edit", "interpolate", "inpaint", "upscale"
HOLE_COLOUR = np.array([255, 0, 255], np.uint8)
GIVES_NAN = "the model gives NaN; on a GPU try --precision fp32, or else train it with a lower --lr"


class Request:
    """Making one checks the options; `generate` does the work."""

    ends: list[Array] | None = None  # of an interpolation, or twice the image to edit
    before: Array = None  # a picture of what is to be changed, (H, W, 3)

    def __init__(self, model: Any, options: dict[str, Any]) -> None:
        edit, interpolate, inpaint, upscale = images = [options.get(name) for name in STARTS]
        class_, guidance = options.get("class_"), options.get("guidance", 1)
        self.model, self.seed, self.on_path = model, options.get("seed", 0), interpolate is not None
        self.batch, shape = options.get("batch_size") or model.full_batch(), model.image_shape
        self.x_T = noise = read_noise(options["noise"], shape) if "noise" in options else None
        default = DEFAULT_SAMPLES if noise is None else len(noise)
        self.count = count = options.get("num_samples") or default
        require(noise is None or count <= default, f"--num-samples is over --noise's {default}")
        given = sum(image is not None for image in images)
        require(given < 2, "give only one of --edit, --interpolate, --inpaint and --upscale")
        require((inpaint is None) == ("mask" not in options), "--inpaint and --mask go together")
        require(edit is not None or "strength" not in options, "--strength is for --edit")
        at_once = min(self.batch, count) * (1 if guidance == 1 else 2)
        require_room(model.backend, model.unet, at_once, training=False)
        share = 1 if edit is None else options.get("strength", 0.5)  # of the way to noise
        self.route = route = Route(model, max(1, round(share * (len(model.abar) - 1))), options)

        # Unless one is asked for, the classes take turns. A path must not change at every image.
        in_turn = model.class_names and class_ is None and not self.on_path
        self.period = len(model.class_names) if in_turn else 1
        self.labels = np.arange(count) % self.period if in_turn else model.labels(class_, count)
        if guidance != 1:
            any_class = label_of(None, model.class_names, model.unet.config.labels)
            route.network = Guided(route.network, guidance, any_class)

        to_device = model.backend.to_device
        if edit is not None:
            self.before = read_image(edit, shape)
            self.ends = [self.before] * 2
        elif interpolate is not None:
            require(len(interpolate) == 2, "interpolate takes two images")
            self.ends = [read_image(image, shape) for image in interpolate]
            start = blending_time(model.abar)
            route.times = [start, *(t for t in route.times if t < start)]
        elif inpaint is not None:
            known, hole = read_image(inpaint, shape), read_mask(options["mask"], inpaint, shape[:2])
            route.correct = keeping_pixels(to_device(from_pixels(known)), to_device(hole))
            self.before = np.where(hole, HOLE_COLOUR, known)
        elif upscale is not None:
            small = read_small_image(upscale, shape)
            route.correct = keeping_means(to_device(from_pixels(small)), shape[:2])
            rows, columns = (covering(small.shape[i], shape[i]).argmax(0) for i in (0, 1))
            self.before = small[rows][:, columns]
        require(route.correct or not route.repeats, "--resample is for --inpaint and --upscale")
        require(noise is None or not self.ends, "that starts from your images; leave out --noise")

    def generate(self, indices: range, progress: Any = None, filmed: tuple[int, ...] = ()) -> Array:
        """uint8 images. With times to film, each has its frames before it, on a second axis."""
        # Images on a path share their noise, so that only the blend differs between them.
        random = Random.for_images(self.seed, [0] * len(indices) if self.on_path else indices)
        x = None if self.x_T is None else self.x_T[indices].astype(np.float32)
        if self.ends:
            shares = np.array(indices, np.float32) / max(1, self.count - 1)
            a, b = map(from_pixels, self.ends)
            eps = random.fork(0).normal(*a.shape)
            x = noised_blend(a, b, shares, eps, self.model.abar[self.route.times[0]])
        labels = None if self.labels is None else self.labels[indices]
        work = partial(self.route.down, filmed=filmed) if filmed else self.route.down
        frames = self.model.map(work, random.keys, labels, x, progress=progress)
        require(np.isfinite(frames).all(), GIVES_NAN)
        return to_pixels(frames if filmed else frames[:, -1])


def batches(count: int, size: int) -> Iterator[range]:
    return (range(count)[start : start + size] for start in range(0, count, size))


def label_of(wanted: Any, names: Sequence[str], labels: int) -> int:
    """A name comes before an index, since names may be numbers. None is "any class"."""
    require(names, "this model has no classes; train one with --conditional")
    if wanted is None:
        problem = 'this model has no label for "any class", so it cannot be guided or evaluated'
        cure = "it needs a class, or _label_names in its config.json for all labels but that last"
        require(labels > len(names), f"{problem}; {cure}")
        return len(names)
    text = str(wanted)
    if text in names:
        return names.index(text)
    alike = [label for label, name in enumerate(names) if name.casefold() == text.casefold()]
    if len(alike) == 1:
        return alike[0]
    if text.isdecimal() and int(text) < len(names):
        return int(text)
    raise UserError(f"there is no class {text!r}; the classes are {listing(names)}")


def listing(names: Sequence[str]) -> str:
    shown = [name if name.isdecimal() else f"{i} {name}" for i, name in enumerate(names[:30])]
    return ", ".join(shown) + (f" and {len(names) - 30} more" if len(names) > 30 else "")
