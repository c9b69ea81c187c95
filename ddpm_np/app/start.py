"""What a run starts from: a preset, another model, or its own checkpoint."""

import math
import os
import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..arrays import Array
from ..backends.backend import Backend
from ..io.checkpoint import VECTORS, Header, load_checkpoint
from ..io.datasets import Dataset, is_name, load_data, load_held_out, parse_size, require_contrast
from ..io.errors import require, require_choice, require_int
from ..io.numpy_files import chunks
from ..io.outputs import command_line
from ..io.settings import Plan
from ..nn.unet import UNet
from ..training import State
from .load import adapted, model_name, read_model
from .presets import PRESETS, Options, fine_tuning_plan, fitting_size, make_plan, validate_objective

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


@dataclass
class Run:
    header: Header
    images: Subset  # to train on
    labels: Array  # of those; None unless the model learns classes
    held_out: Array  # images, perhaps none
    vectors: dict[str, Array]  # all four to resume; "params" to fine-tune; none for a new model
    header_with: Callable[[Options], Header] | None = None  # a new run's, given other defaults
    was_finished: bool = False

    @property
    def plan(self) -> Plan:
        return self.header.plan

    def set_steps(self, max_steps: int) -> None:
        recipe = replace(self.plan.recipe, max_steps=max_steps)
        self.header = replace(self.header, plan=replace(self.plan, recipe=recipe))

    def first_state(self, backend: Backend) -> State:
        """Empties `vectors`, so that a large model is not held twice."""
        vectors = {kind: backend.to_device(self.vectors.pop(kind)) for kind in list(self.vectors)}
        if "ema" in vectors:
            return State(**vectors, step=self.header.step)
        if not vectors:
            params = UNet(self.plan.unet).layout.initial(self.plan.recipe.seed)
            vectors["params"] = backend.to_device(params)
        return State.starting_at(vectors["params"])


def new_run(source: Any, options: Options) -> Run:
    preset, init = options.get("preset", "small"), options.get("init")
    require_choice("--preset", preset, PRESETS)
    size, channels = options.get("image_size"), options.get("channels")
    model = None if init is None else read_model(init)
    base = model[0] if model else PRESETS[preset].unet
    if model or preset != "small":
        size = base.image_size if size is None else size
        channels = base.channels if channels is None else channels

    def plan_for(shape: tuple[int, int, int], options: Options) -> Plan:
        if model:
            return fine_tuning_plan(preset, *model[:2], shape[:2], options)
        return make_plan(preset, shape, options)

    if size is not None:  # find a wrong option before a long wait for the images
        plan_for((*parse_size(size), 3), options)
    data, labels = load_data(source, size, channels), None
    if size is None and (fit := fitting_size(data.images.shape[1:3], options)):
        data = load_data(source, fit, channels)
        data.notes.append("that is the nearest size that the network can halve")
    require_contrast(data)
    if options.get("conditional") or (model and model[1].class_names):
        labels, class_names = classes_of(data)
        options = options | {"class_names": class_names}
    plan, count = plan_for(data.images.shape[1:], options), len(data.images)
    hold_out = options.get("hold_out")
    own = own_split(source, plan, hold_out)
    if hold_out is None and own is None:
        hold_out = min(MEASURED, count // 20) if count >= LEAST_TO_SPARE else 0
    require_int("with this data, --hold-out", hold_out or 0, 0, count - 1)
    header = Header(
        plan,
        preset,
        width=options.get("width", base.widths[0]),
        save_every=options.get("save_every", 0),
        init=model_name(init),
        data=source_name(source),
        data_count=count,
        data_crc=checksum(data.images, labels),
        hold_out=hold_out,
        snapshots=bool(options.get("snapshots")),
    )

    def header_with(defaults: Options) -> Header:
        chosen = defaults | options
        plan = plan_for(data.images.shape[1:], chosen)
        return replace(header, plan=plan, width=chosen.get("width", header.width))

    run = divided(header, data, labels, own, {"params": adapted(model, plan)} if model else {})
    return replace(run, header_with=header_with)


def classes_of(data: Dataset) -> tuple[Array, tuple[str, ...]]:
    """Only the classes that have images: the model could not draw the others."""
    used, labels = np.unique([] if data.labels is None else data.labels, return_inverse=True)
    require(len(used) > 1, f"a conditional model cannot learn from this data: {data.why_no_labels}")
    assert data.class_names
    return labels, tuple(str(data.class_names[label]) for label in used)


def own_split(source: Any, plan: Plan, hold_out: int | None) -> Dataset | None:
    shape = plan.unet.image_size, plan.unet.channels
    return load_held_out(source, *shape) if hold_out is None else None


def divided(header: Header, data: Dataset, labels: Array, own: Any, vectors: Any) -> Run:
    """The same images are held out whatever the seed, so that runs can be compared."""
    order, count = np.random.default_rng(0).permutation(len(data.images)), header.hold_out or 0
    held_out, kept = data.images[order[: min(count, MEASURED)]], np.sort(order[count:])
    if own:
        held_out = own.images[np.random.default_rng(0).permutation(len(own.images))[:MEASURED]]
    labels = None if labels is None else labels[kept]
    return Run(header, Subset(data, kept), labels, held_out, vectors)


def resumed_run(checkpoint: Path, source: Any, options: Options) -> Run:
    header, vectors = load_checkpoint(checkpoint, *VECTORS)
    plan, anew = header.plan, "start a new run from these weights with --init"
    validate_objective(plan.recipe, plan.diffusion)
    for name, was in settings_of(header).items():
        now: Any = options.get(name, was)
        now = parse_size(now) if name == "image_size" else now
        now = model_name(now) if name == "init" else now
        flag = f"--{name.replace('_', '-')} {now}"
        require(
            np.array_equal(now, was),
            f"{flag} conflicts with the run's {was}; leave it out, or {anew}",
        )
    max_steps = options.get("max_steps", plan.recipe.max_steps)
    require_int("with this run, --max-steps", max_steps, max(1, header.step), 10**9)
    was_finished, spent = header.step == plan.recipe.max_steps, header.seconds / 60
    require(
        was_finished or options.get("minutes", math.inf) > spent,
        f"--minutes is the whole run's, and it has had {spent:.3g}; give more, or leave it out",
    )

    if source is None:
        require(header.data is not None, "this run's data came from Python; give it the same again")
        source = header.data or None
    data = load_data(source, plan.unet.image_size, plan.unet.channels)
    labels = classes_of(data)[0] if plan.diffusion.class_names and data.labels is not None else None
    count, place = len(data.images), source_name(source)
    same_count = count == header.data_count
    now = "other pixels, other labels or another order" if same_count else f"{count:,}"
    require(
        same_count and checksum(data.images, labels) == header.data_crc,
        f"the data has changed, or this version reads it differently: the run had "
        f"{header.data_count:,} images and there are now {now}. "
        f"{data.summary}. Restore them, or {anew}: "
        + command_line("train", "--init", checkpoint.parent, *(("--data", place) if place else ())),
    )
    changed = {key: options[key] for key in options.keys() & {"save_every", "snapshots"}}
    own = own_split(source, plan, header.hold_out)
    run = divided(replace(header, data=place, **changed), data, labels, own, vectors)
    run.was_finished = was_finished
    run.set_steps(max_steps)
    return run


def settings_of(header: Header) -> Options:
    """The value of each option that cannot change in a run."""
    unet = header.plan.unet
    settings = asdict(unet) | asdict(header.plan.diffusion) | asdict(header.plan.recipe)
    del settings["max_steps"]
    return settings | {
        "preset": header.preset,
        "init": header.init,
        "hold_out": header.hold_out,
        "conditional": bool(unet.labels),
        "width": header.width,
        "multipliers": [width / header.width for width in unet.widths],
        "attention": sorted(unet.map_size(level)[0] for level in unet.attention_levels),
    }


def source_name(data: Any) -> str | None:
    if data is None or is_name(data):
        return data or ""
    return str(Path(data).expanduser().absolute()) if isinstance(data, str | os.PathLike) else None


def checksum(images: Array, labels: Array) -> int:
    crc = 0 if labels is None else zlib.crc32(labels.astype("<i8").data)
    for chunk in chunks(images):
        crc = zlib.crc32(np.ascontiguousarray(chunk).data, crc)
    return crc
