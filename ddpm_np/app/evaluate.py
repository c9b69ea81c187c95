"""Measuring a model's bits per dimension on a set of images, and samples' distance from them."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..arrays import Array
from ..backends.guest import working
from ..extensions.distance import distances
from ..extensions.likelihood import Terms, choose_times, measure_terms, rate_distortion, summarise
from ..io.datasets import load_data
from ..io.errors import require, require_int
from ..io.outputs import PathLike, new_folder, require_unused
from ..io.plots import rate_distortion_chart
from ..io.progress import progress_bar, say
from ..io.settings import LARGENESS, MAX_SEED
from ..rng import Random
from .load import Source, load
from .memory import require_room
from .model import Model
from .request import GIVES_NAN, batches
from .route import choose_variance, clip_within


def evaluate(
    model: Source = None,
    data: Any = None,
    *,
    out: PathLike | None = None,
    samples: Any = None,
    num_images: int | None = None,
    variance: str | None = None,
    exact: bool = False,
    seed: int = 0,
    **loading: Any,
) -> dict[str, Any]:
    """The variational bound on `data` in bits/dim, and the distance of any `samples` from it."""
    require_unused(out)
    require(data is not None, "give --data: images that the model was not trained on")
    require_int("--seed", seed, 0, MAX_SEED)
    require_int("--num-images", 1 if num_images is None else num_images, 1, 10**9)
    loaded = shape = None
    result: dict[str, Any] = {}
    if model is not None or samples is None or any(Path("runs").glob("*/checkpoint.npz")):
        loaded = load(model, **loading)
        variance, shape = choose_variance(loaded.diffusion, variance), loaded.image_shape
        loaded.labels(None, 1)  # refuse now a model that cannot do without a class
        require_room(loaded.backend, loaded.unet, loaded.full_batch(), training=False)
    if samples is not None:
        samples = load_data(samples, *((shape[:2], shape[2]) if shape else ())).images
        shape = samples.shape[1:]
    assert shape
    real = load_data(data, shape[:2], shape[2], "test")
    say(real.summary)
    if samples is not None:
        require(len(samples) > 1 and len(real.images) > 3, "a distance needs more images than that")
        result = distances(samples, real.images)
    folder = new_folder(out, "samples")
    if loaded and variance:
        images = real.images[:num_images]
        say(f"Evaluating {len(images):,} images, {variance} variance, on the {loaded.backend.name}")
        terms = bound_terms(loaded, images, variance, exact, seed)
        settings = {"num_images": len(images), "variance": variance, "exact": exact}
        result = summarise(terms) | settings | result
        curve = np.array(rate_distortion(terms, loaded.diffusion.timesteps))
        columns = "t,bits_per_dim,rmse"
        np.savetxt(folder / "rate_distortion.csv", curve, "%.6g", ",", header=columns, comments="")
        rate_distortion_chart(curve[:, 1], curve[:, 2]).save(folder / "rate_distortion.png")
    (folder / "result.json").write_text(json.dumps(result) + "\n")
    say(f"Wrote {folder}: {', '.join(sorted(path.name for path in folder.iterdir()))}")
    return result


def bound_terms(model: Model, images: Array, variance: str, exact: bool, seed: int) -> Terms:
    abar, clip = model.backend.to_device(np.array(model.abar)), clip_within(model.diffusion.clip)
    work = partial(measure_terms, model.network, abar, clip, LARGENESS.get(variance))
    t, weight = choose_times(len(images), model.diffusion.timesteps, exact, seed)
    parts = []
    with working(), progress_bar("evaluating", t.size, "term") as bar:
        for terms in batches(t.size, 4 * model.full_batch()):
            pixels = images[np.array(terms) // t.shape[1]]
            keys, labels = Random.for_images(seed, terms).keys, model.labels(None, len(terms))
            parts.append(model.map(work, pixels, t.ravel()[terms], keys, labels))
            bar.update(len(terms))
    bits, error, prior = np.concatenate(parts).T.reshape(3, *t.shape)
    require(np.isfinite(bits).all(), GIVES_NAN)
    return Terms(t, weight, bits * weight, error, prior[:, 0])
