"""Sampling into a folder."""

import math
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..arrays import Array
from ..forward import to_pixels
from ..io.figures import grid, save_before_and_after, save_trajectory
from ..io.numpy_files import blame_file
from ..io.outputs import PathLike, new_folder, require_unused
from ..io.progress import progress_bar, say
from ..io.samples import write_samples
from ..ranks import Alone, world
from ..request import Request
from .load import Source, load_on

FRAMES = 50  # in a trajectory, at most
FOLLOWED = 8  # images whose trajectory is drawn


def sample(
    model: Source = None,
    *,
    out: PathLike | None = None,
    noise: Any = None,
    trajectory: bool = False,
    **options: Any,
) -> Path:
    """Write grid.png, images/ and samples.npz, and return their folder.

    The other keywords are those of `load` and of `Model.sample`.
    """
    ranks = world()
    with ranks.failing_together():
        require_unused(out)
        loading = options.keys() & {"device", "threads", "precision", "ema"}
        model = load_on(ranks, model, **{name: options.pop(name) for name in loading})
        if isinstance(noise, str | os.PathLike):
            with blame_file(f"cannot read --noise {noise} as a .npy file"):
                noise = np.lib.format.open_memmap(os.path.expanduser(noise), mode="r")
        request = Request(model, noise=noise, **options)
        ranks.everyones("checked")  # before the folder exists
        folder = ranks.everyones(None if ranks.rank else new_folder(out, "samples"))[0]
        write_request(request, folder, trajectory, ranks)
    return folder


def write_request(request: Request, folder: Path, trajectory: bool, ranks: Alone) -> None:
    model, times = request.model, request.route.times[:-1]
    steps = len(times) + request.route.repeats
    filmed = {times[i] for i in np.linspace(0, len(times) - 1, FRAMES).round().astype(int)}
    frames: dict[int, Array] = {}

    def watch(t: int, x_t: Array, x_0: Array) -> None:
        bar.update(len(x_t))
        if trajectory and t in filmed and t not in frames:  # the first batch only
            frames[t] = model.xp.stack([x_t[:FOLLOWED], x_0[:FOLLOWED]], axis=1)

    def batches() -> Iterator[Array]:
        for everyones in request.batches(request.batch * ranks.size):
            each = math.ceil(len(everyones) / ranks.size)
            mine = everyones[ranks.rank * each :][:each]
            yield from ranks.everyones(request.generate(mine, watch) if mine else [])
            bar.update((len(everyones) - len(mine)) * steps)

    say(f"Sampling {request.count:,} images in {steps} steps on the {model.ops.name}")
    with progress_bar("sampling", request.count * steps, "image-step") as bar:
        if ranks.rank:
            deque(batches(), maxlen=0)
            return
        shape = request.count, *model.image_shape
        first = write_samples(folder, batches(), shape, request.labels)
    grid(first, period=request.period).save(folder / "grid.png")
    if request.before is not None:
        save_before_and_after(folder / "before_after.png", request.before, first)
    if request.ends is not None:
        row = np.stack([request.ends[0], *first, request.ends[1]])
        grid(row, columns=len(row)).save(folder / "interpolation.png")
    if trajectory:
        film = to_pixels(np.stack([model.ops.to_host(frame) for frame in frames.values()]))
        save_trajectory(folder, film, first[: film.shape[1]])
    say(f"Wrote {folder}: {', '.join(sorted(path.name for path in folder.iterdir()))}")
