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
from ..io.errors import require
from ..io.figures import DARK, chart
from ..io.images import KEPT_SIDE
from ..io.outputs import new_folder, require_unused
from ..io.progress import progress_bar, say
from ..io.settings import LARGENESS
from ..rng import Random
from .load import Source, load
from .memory import require_room
from .model import Model
from .options import EVALUATION, MACHINE, MODEL, SEED, only, taking
from .request import GIVES_NAN, batches
from .route import choose_variance, clip_within


@taking(*MODEL, *EVALUATION, *MACHINE, SEED)
@working()
def evaluate(model: Source = None, data: Any = None, **options: Any) -> dict[str, Any]:
    """The variational bound on `data` in bits/dim, and the distance of any `samples` from it."""
    out, exact, seed = options.get("out"), options.get("exact", False), options.get("seed", 0)
    require_unused(out)
    require(data is not None, "give --data: images that the model was not trained on")
    samples, loaded, result = options.get("samples"), None, dict[str, Any]()
    if model is not None or samples is None or any(Path("runs").glob("*/checkpoint.npz")):
        loaded = load(model, ema=options.get("ema"), **only(MACHINE, options))
        variance = choose_variance(loaded.diffusion, options.get("variance"))
        loaded.labels(None, 1)  # refuse now a model that cannot do without a class
        require_room(loaded.backend, loaded.unet, loaded.full_batch(), training=False)
        real = load_data(data, loaded.image_shape[:2], loaded.image_shape[2], split="test")
        say(real.summary)
    if samples is not None:
        large = loaded and max(loaded.image_shape) > KEPT_SIDE  # `load_data` would shrink those
        result = distance_of(samples, data, real.images.shape[1:3] if large else None)
    folder = new_folder(out, "samples")
    if loaded:
        images = real.images[: options.get("num_images")]
        say(f"Evaluating {len(images):,} images, {variance} variance, on the {loaded.backend.name}")
        terms = bound_terms(loaded, images, variance, exact, seed)
        settings = {"num_images": len(images), "variance": variance, "exact": exact}
        result = summarise(terms) | settings | result
        curve = np.array(rate_distortion(terms, loaded.diffusion.timesteps))
        columns = "t,bits_per_dim,rmse"
        np.savetxt(folder / "rate_distortion.csv", curve, "%.6g", ",", header=columns, comments="")
        line = "RMSE in grey levels", DARK, curve[:, 1], curve[:, 2]
        chart("distortion by rate (bits/dim)", [line]).save(folder / "rate_distortion.png")
    (folder / "result.json").write_text(json.dumps(result) + "\n")
    say(f"Wrote {folder}: {', '.join(sorted(path.name for path in folder.iterdir()))}")
    return result


def distance_of(samples: Any, data: Any, size: Any) -> dict[str, float]:
    """At the samples' size and in colour if either is, though the newest run may be neither."""
    made = load_data(samples, size).images
    real = load_data(data, made.shape[1:3], 3 if made.shape[3] == 3 else None, split="test")
    say(f"Comparing {len(made):,} samples with {real.summary}")
    require(len(made) > 1 and len(real.images) > 3, "a distance needs more images than that")
    return distances(np.broadcast_to(made, (len(made), *real.images.shape[1:])), real.images)


def bound_terms(model: Model, images: Array, variance: str, exact: bool, seed: int) -> Terms:
    abar, clip = model.backend.to_device(np.array(model.abar)), clip_within(model.diffusion.clip)
    work = partial(measure_terms, model.network, abar, clip, LARGENESS.get(variance))
    t, weight = choose_times(len(images), model.diffusion.timesteps, exact, seed)
    parts = []
    with progress_bar("evaluating", t.size, "term") as bar:
        for terms in batches(t.size, 4 * model.full_batch()):
            pixels = images[np.array(terms) // t.shape[1]]
            keys, labels = Random.for_images(seed, terms).keys, model.labels(None, len(terms))
            parts.append(model.map(work, pixels, t.ravel()[terms], keys, labels))
            bar.update(len(terms))
    bits, error, prior = np.concatenate(parts).T.reshape(3, *t.shape)
    require(np.isfinite(bits).all(), GIVES_NAN)
    return Terms(t, weight, bits * weight, error, prior[:, 0])
