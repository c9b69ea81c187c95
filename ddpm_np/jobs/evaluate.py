"""Measuring a model's bits per dimension on a set of images."""

import json
from typing import Any

import numpy as np

from ..arrays import Array
from ..extensions.likelihood import choose_times, measure_terms, rate_distortion, summarise
from ..io.datasets import load_data
from ..io.errors import require, require_int
from ..io.outputs import PathLike, new_folder, require_unused
from ..io.plots import save_rate_distortion
from ..io.progress import progress_bar, say
from ..io.settings import MAX_SEED
from ..memory import require_room
from ..ranks import Alone
from ..request import GIVES_NAN
from ..samplers import choose_variance
from ..sampling import Estimate
from .load import Source, load_on


def evaluate(
    model: Source = None,
    data: Any = None,
    *,
    out: PathLike | None = None,
    num_images: int | None = None,
    variance: str | None = None,
    exact: bool = False,
    seed: int = 0,
    **loading: Any,
) -> dict[str, Any]:
    """The variational bound on `data`, in bits/dim. Also draws the rate-distortion curve."""
    require_unused(out)
    require(data is not None, "give --data: images that the model was not trained on")
    require_int("--seed", seed, 0, MAX_SEED)
    if num_images is not None:
        require_int("--num-images", num_images, 1, 10**9)
    loaded = load_on(Alone(), model, **loading)
    T = loaded.diffusion.timesteps
    variance = choose_variance(loaded.diffusion, variance, T)
    loaded.labels(None, 1)  # refuse now a model that cannot do without a class
    H, W, C = loaded.image_shape
    images = load_data(data, (H, W), C, "test").images[:num_images]
    batch = loaded.network.full_batch()
    require_room(loaded.network, batch, training=False)
    times = choose_times(len(images), T, exact, seed)
    folder = new_folder(out, "samples")
    abar = loaded.xp.asarray(loaded.abar)

    def estimate(x_t: Array, t: Array) -> Estimate:
        output = loaded.output(x_t.astype(np.float32), t, loaded.labels(None, len(t)))
        at = t.reshape(-1, 1, 1, 1)
        bar.update(len(t))
        return loaded.estimate(x_t, output, abar[at], abar[at - 1], variance)

    say(f"Evaluating {len(images):,} images, {variance} variance, on the {loaded.ops.name}")
    with progress_bar("evaluating", times[0].size, "term") as bar:
        terms = measure_terms(loaded.ops, estimate, images, loaded.abar, times, seed, batch)
    require(np.isfinite(terms.bits).all(), GIVES_NAN)
    result = summarise(terms) | {"num_images": len(images), "variance": variance, "exact": exact}
    (folder / "result.json").write_text(json.dumps(result) + "\n")
    curve = np.array(rate_distortion(terms, T))
    columns = "t,bits_per_dim,rmse"
    np.savetxt(folder / "rate_distortion.csv", curve, "%.6g", ",", header=columns, comments="")
    save_rate_distortion(folder / "rate_distortion.png", curve[:, 1], curve[:, 2])
    say(f"Wrote {folder / 'rate_distortion.png'}, its .csv and result.json")
    return result
