"""Sampling into a folder."""

import zipfile
from collections import deque
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.format import write_array_header_1_0

from ..arrays import Array
from ..backends.backend import split
from ..backends.ranks import Ranks
from ..io.figures import grid, save_before_and_after, save_trajectory
from ..io.images import to_image
from ..io.outputs import atomic_write, new_folder, require_unused
from ..io.progress import progress_bar, say
from .launcher import job, require_one_job
from .load import Source, load
from .options import EDITING, MACHINE, MODEL, SAMPLING, SEED, TRAJECTORY, only, taking
from .request import Request, batches

FRAMES = 50  # in a trajectory, at most
IN_GRID = 100
FOLLOWED = 8  # images whose trajectory is drawn


@taking(*MODEL, *SAMPLING, TRAJECTORY, *EDITING, *MACHINE, SEED)
def sample(model: Source = None, **options: Any) -> Path:
    """Write grid.png, images/ and samples.npz, and return their folder. See `Model.sample`."""
    with job() as ranks:
        require_unused(out := options.get("out"))
        model = load(model, ema=options.get("ema"), ranks=ranks, **only(MACHINE, options))
        request = Request(model, options)
        if ranks.size > 1:
            asked = only([*SAMPLING, *EDITING, SEED], options), str(out), request.x_T
            require_one_job(ranks, options=asked, weights=model.backend.to_host(model.params))
        folder = ranks.firsts(lambda: new_folder(out, "samples"))
        write_request(request, folder, options.get("trajectory", False), ranks)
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
            yield from chain(*ranks.everyones(generate(mine) if mine else []))
            bar.update(batch.stop * steps - bar.n)

    say(f"Sampling {request.count:,} images in {steps} steps on the {model.backend.name}")
    with progress_bar("sampling", request.count * steps, "image-step") as bar:
        if ranks.rank:
            deque(gathered(), maxlen=0)
            return
        first = write_samples(folder, gathered(), request)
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


def write_samples(folder: Path, images: Iterator[Array], request: Request) -> Array:
    """Write images/ and samples.npz as they come, so that memory stays flat. Returns the first."""
    (folder / "images").mkdir()
    model, count, first = request.model, int(request.count), list[Array]()
    classes = {"arr_1": request.labels, "class_names": model.class_names}
    with atomic_write(folder / "samples.npz") as file, zipfile.ZipFile(file, "w") as archive:
        for name, values in classes.items() if model.class_names else ():
            with archive.open(f"{name}.npy", "w") as array:
                np.save(array, values)
        with archive.open("arr_0.npy", "w", force_zip64=True) as array:
            shape = count, *map(int, model.image_shape)
            write_array_header_1_0(array, {"descr": "|u1", "fortran_order": False, "shape": shape})
            for index, image in enumerate(images):
                array.write(image.tobytes())
                to_image(image).save(folder / f"images/{index:0{max(5, len(str(count - 1)))}}.png")
                first += [image] if index < IN_GRID else []
    return np.stack(first)
