"""What a run starts from: a preset, another model, or its own checkpoint."""

import math
import zlib
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..arrays import Array
from ..backends.backend import Backend
from ..io.checkpoint import FILE_NAME, VECTORS, load_checkpoint
from ..io.datasets import Dataset, load_data, load_held_out, require_contrast, source_of
from ..io.errors import require, require_int
from ..io.images import chunks
from ..io.outputs import PathLike, command_line
from ..io.settings import Plan
from ..training import State
from .load import adapted, model_name, newest_run, read_model
from .model import Model
from .options import NETWORK, RUN
from .presets import PRESETS, Options, fitting_size, initial_weights, make_plan, normalised

MEASURED = 128  # held-out images that the loss is measured on, at most
LEAST_TO_SPARE = 200  # a smaller set has no images to hold out


class Subset:
    """Some of a dataset's images, which may be on the disk."""

    def __init__(self, data: Dataset, indices: Array) -> None:
        self.data, self.indices = data, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, chosen: Any) -> Array:
        self.data.require_unchanged()
        return self.data.images[self.indices[chosen]]


class Run:
    """A plan at work. `vectors` are all four to resume, "params" to fine-tune, or else none."""

    backend: Backend
    folder: Path
    options: Options | None = None  # all that a new run's plan was made from
    was_finished = False

    def __init__(self, plan: Plan, source: Any, data: Dataset, labels: Array, vectors: Any) -> None:
        count, shape = len(data.images), (plan.unet.image_size, plan.unet.channels)
        own = load_held_out(source, *shape) if plan.hold_out is None else None
        if plan.hold_out is None and not own and not plan.step:
            plan.hold_out = min(MEASURED, count // 20) if count >= LEAST_TO_SPARE else 0
        require_int("with this data, --hold-out", spared := plan.hold_out or 0, 0, count - 1)
        # The same images are held out whatever the seed, so that runs can be compared.
        order = np.random.default_rng(0).permutation(count)
        self.held_out, kept = data.images[order[: min(spared, MEASURED)]], np.sort(order[spared:])
        if own:
            order = np.random.default_rng(0).permutation(len(own.images))
            self.held_out = own.images[order[:MEASURED]]
        self.plan, self.images, self.vectors = plan, Subset(data, kept), vectors
        self.labels = None if labels is None else labels[kept]

    def start(self) -> None:
        """Moves `vectors` into the state, so that a large model is not held twice."""
        given = self.vectors or {"params": initial_weights(self.plan)}
        moved, step = {k: self.backend.to_device(given.pop(k)) for k in list(given)}, self.plan.step
        self.state = State(**moved, step=step) if "ema" in moved else State.starting_at(**moved)

    def model(self) -> Model:
        return Model(self.plan.unet, self.plan.diffusion, self.state.ema, self.backend)


def new_run(source: Any, options: Options) -> Run:
    options, preset, init = normalised(options), options.get("preset", "small"), options.get("init")
    size, channels = options.get("image_size"), options.get("channels")
    model = None if init is None else read_model(init)
    if model or preset != "small":
        base = model[0] if model else PRESETS[preset].unet
        size, channels = size or base.image_size, options.get("channels", base.channels)
    if size is not None:  # find a wrong option before a long wait for the images
        make_plan(preset, (*size, 3), options, model)
    data, labels = load_data(source, size, channels), None
    if size is None and (fit := fitting_size(data.images.shape[1:3], options)):
        data = load_data(source, fit, channels)
        data.notes.append("that is the nearest size that the network can halve")
    require_contrast(data)
    if options.get("conditional") or (model and model[1].class_names):
        labels, options["class_names"] = classes_of(data)
    options |= {"init": model_name(init), "data": source_of(source), "data_count": len(data.images)}
    options["data_crc"] = checksum(data.images, labels)
    plan = make_plan(preset, data.images.shape[1:], options, model)
    run = Run(plan, source, data, labels, {"params": adapted(model, plan)} if model else {})
    run.options = options | {"hold_out": plan.hold_out}
    return run


def classes_of(data: Dataset) -> tuple[Array, tuple[str, ...]]:
    """Only the classes that have images: the model could not draw the others."""
    used, labels = np.unique([] if data.labels is None else data.labels, return_inverse=True)
    require(len(used) > 1, f"a conditional model cannot learn from this data: {data.why_no_labels}")
    assert data.class_names
    return labels, tuple(str(data.class_names[label]) for label in used)


def folder_to_resume(resume: PathLike | bool, out: PathLike | None) -> Path:
    named = [Path(path).expanduser() for path in (resume, out) if path and path is not True]
    named = [path.parent if path.name == FILE_NAME else path for path in named]
    places = {path.resolve() for path in named}
    require(len(places) < 2, "--resume carries on in the run's own folder; leave out --out")
    folder = named[0] if named else newest_run()
    require((folder / FILE_NAME).is_file(), f"{folder} holds no {FILE_NAME} to resume from")
    return folder


def resumed_run(folder: Path, source: Any, options: Options) -> Run:
    (plan, vectors), options = load_checkpoint(folder / FILE_NAME, *VECTORS), normalised(options)
    options |= {"init": model_name(options["init"])} if "init" in options else {}
    anew, fixed = "start a new run from these weights with --init", settings_of(plan)
    for option in (*RUN, *NETWORK):  # this code may lack the run's loss
        if option.check and option.name in fixed:
            option.check(option.flag, fixed[option.name])
    for name in (name for name in fixed if name in options):
        was, now = fixed[name], options[name]
        problem = f"--{name.replace('_', '-')} {now} conflicts with the run's {was}"
        require(np.array_equal(now, was), f"{problem}; leave it out, or {anew}")
    max_steps = options.get("max_steps", plan.recipe.max_steps)
    require_int("with this run, --max-steps", max_steps, max(1, plan.step), 10**9)
    was_finished, spent = plan.step == plan.recipe.max_steps, plan.seconds / 60
    problem = f"--minutes is the whole run's, and it has had {spent:.3g}; give more, or none"
    require(was_finished or options.get("minutes", math.inf) > spent, problem)

    if source is None:
        require(plan.data is not None, "this run's data came from Python; give it the same again")
        source = plan.data or None
    data = load_data(source, plan.unet.image_size, plan.unet.channels)
    labels = classes_of(data)[0] if plan.diffusion.class_names and data.labels is not None else None
    count, plan.data = len(data.images), source_of(source)
    same_count, place = count == plan.data_count, ("--data", plan.data) if plan.data else ()
    now = "other pixels, other labels or another order" if same_count else f"{count:,}"
    problem = "the data has changed, or this version reads it differently: the run had "
    problem += f"{plan.data_count:,} images and there are now {now}. {data.summary}"
    cure = f"Restore them, or {anew}: {command_line('train', '--init', folder, *place)}"
    require(same_count and checksum(data.images, labels) == plan.data_crc, f"{problem}. {cure}")
    plan = replace(plan, **{k: options[k] for k in options.keys() & {"save_every", "snapshots"}})
    run = Run(plan.lasting(max_steps), source, data, labels, vectors)
    run.was_finished = was_finished
    return run


def settings_of(plan: Plan) -> Options:
    """The value of each option that cannot change in a run."""
    unet = plan.unet
    settings = asdict(unet) | asdict(plan.diffusion) | asdict(plan.recipe)
    del settings["max_steps"]
    settings |= {name: getattr(plan, name) for name in ("preset", "init", "hold_out", "width")}
    settings["multipliers"] = [width / plan.width for width in unet.widths]
    settings["attention"] = sorted(unet.map_size(level)[0] for level in unet.attention_levels)
    return settings | {"conditional": bool(unet.labels)}


def checksum(images: Array, labels: Array) -> int:
    crc = 0 if labels is None else zlib.crc32(labels.astype("<i8").data)
    for chunk in chunks(images):
        crc = zlib.crc32(np.ascontiguousarray(chunk).data, crc)
    return crc
