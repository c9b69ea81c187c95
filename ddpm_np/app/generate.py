"""Sampling into a folder."""

import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..arrays import Array
from ..backends.backend import split
from ..backends.ranks import Ranks
from ..io.figures import grid, save_before_and_after, save_trajectory
from ..io.numpy_files import blame_file
from ..io.outputs import PathLike, new_folder, require_unused
from ..io.progress import progress_bar, say
from ..io.samples import write_samples
from .launcher import job, require_one_job
from .load import Source, load
from .request import Request, batches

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
    with job() as ranks:
        require_unused(out)
        loading = options.keys() & {"device", "threads", "precision", "reference", "ema"}
        model = load(model, ranks=ranks, **{name: options.pop(name) for name in loading})
        if isinstance(noise, str | os.PathLike):
            with blame_file(f"cannot read --noise {noise} as a .npy file"):
                noise = np.lib.format.open_memmap(os.path.expanduser(noise), mode="r")
        request = Request(model, noise=noise, **options)
        if ranks.size > 1:
            weights = model.backend.to_host(model.params)
            require_one_job(ranks, options=(options, str(out), noise), weights=weights)
        folder = ranks.everyones(None if ranks.rank else new_folder(out, "samples"))[0]
        write_request(request, folder, trajectory, ranks)
    return folder


def write_request(request: Request, folder: Path, trajectory: bool, ranks: Ranks) -> None:
    model, times, film = request.model, request.route.times, []
    steps = len(times) - 1 + request.route.repeats
    filmed = tuple(times[i] for i in np.linspace(0, len(times) - 2, FRAMES).round().astype(int))

    def progress(images: float) -> None:
        bar.update(int(images * ranks.size))

    def generate(mine: range) -> Array:
        if not (trajectory and mine.start == 0):
            return request.generate(mine, progress)
        frames = request.generate(mine, progress, filmed)
        film.append(frames[:FOLLOWED].copy())
        return frames[:, -1]

    def gathered() -> Iterator[Array]:
        for batch in batches(request.count, request.batch * ranks.size):
            mine = split(batch, ranks.size)[ranks.rank]
            yield from ranks.everyones(generate(mine) if mine else [])
            bar.update(batch.stop * steps - bar.n)

    say(f"Sampling {request.count:,} images in {steps} steps on the {model.backend.name}")
    with progress_bar("sampling", request.count * steps, "image-step") as bar:
        if ranks.rank:
            deque(gathered(), maxlen=0)
            return
        classes = {"arr_1": request.labels, "class_names": np.array(model.class_names)}
        shape = request.count, *model.image_shape
        first = write_samples(folder, gathered(), shape, classes if model.class_names else {})
    grid(first, period=request.period).save(folder / "grid.png")
    if request.before is not None:
        save_before_and_after(folder / "before_after.png", request.before, first)
    if request.ends and request.on_path:
        row = [request.ends[0], *first, request.ends[1]]
        grid(row, columns=len(row)).save(folder / "interpolation.png")
    if trajectory:
        save_trajectory(folder, film[0])
    say(f"Wrote {folder}: {', '.join(sorted(path.name for path in folder.iterdir()))}")
    say(f"That was seed {request.seed}. For other images, add --seed {request.seed + 1}")
