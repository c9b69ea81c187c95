"""What a run starts from: a preset, another model, or its own checkpoint."""

import os
import zlib
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..arrays import Array
from ..classes import classes_of
from ..extensions.quick_start import quicken
from ..io.checkpoint import VECTORS, Header, Origin, load_checkpoint
from ..io.datasets import is_name, load_data, parse_size
from ..io.errors import require, require_choice, require_int
from ..io.numpy_files import chunks
from ..nn.network import Network
from ..nn.unet import UNet
from ..presets import PRESETS, Options, Plan, fine_tuning_plan, make_plan
from ..training import State
from .load import Contents, read_model


class Start(NamedTuple):
    header: Header
    images: Array
    labels: Array  # None unless the model learns classes
    vectors: dict[str, Array]  # all four to resume; "params" to fine-tune; none for a new model


def new_start(data: Any, options: Options) -> Start:
    preset, init = options.get("preset", "small"), options.get("init")
    require_choice("--preset", preset, PRESETS)
    size, channels = options.get("image_size"), options.get("channels")
    model = None if init is None else read_model(init)
    if model or preset != "small":
        unet = model[0] if model else PRESETS[preset].unet
        size = unet.image_size if size is None else size
        channels = unet.channels if channels is None else channels

    def plan_for(shape: tuple[int, int, int]) -> Plan:
        if model:
            return fine_tuning_plan(preset, *model[:2], shape[:2], options)
        return make_plan(preset, shape, options)

    if size is not None:  # find a wrong option before a long wait for the images
        plan_for((*parse_size(size), 3))
    dataset = load_data(data, size, channels)
    images, labels = dataset.images, None
    if options.get("conditional") or (model and model[1].class_names):
        labels, class_names = classes_of(dataset.labels, dataset.class_names)
        options = options | {"class_names": class_names}
    plan = plan_for(images.shape[1:])
    origin = Origin(
        preset=preset,
        width=options.get("width", plan.unet.widths[0]),
        save_every=options.get("save_every", min(5000, max(500, plan.recipe.max_steps // 5))),
        init=os.fspath(init) if isinstance(init, str | os.PathLike) else None,
        data=source_of(data),
        data_count=len(images),
        data_crc=checksum(images, labels),
    )
    return Start(
        Header(plan, origin), images, labels, {"params": adapted(model, plan)} if model else {}
    )


def adapted(model: Contents, plan: Plan) -> Array:
    """A model's weights in a network that may have a variance or classes that the model lacks."""
    unet, diffusion, params = model
    old, layout = UNet(unet).layout.views(params), UNet(plan.unet).layout
    flat = np.zeros(layout.size, np.float32)  # so that what is new changes nothing at first
    for name, view in layout.views(flat).items():
        if name == "time.label.weight" and unet.labels:
            rows = dict(zip((*diffusion.class_names, None), old[name], strict=False))
            view[:] = rows.get(None, old[name].mean(axis=0))  # a new class starts as "any class"
            for row, class_name in zip(view, plan.diffusion.class_names, strict=False):
                row[:] = rows.get(class_name, row)
        elif name in old:
            view[..., : old[name].shape[-1]] = old[name]
    return flat


def resumed_start(checkpoint: Path, data: Any, options: Options) -> Start:
    header, vectors = load_checkpoint(checkpoint, *VECTORS)
    plan, origin = header.plan, header.origin
    for name, was in settings_of(header).items():
        now: Any = options.get(name, was)
        now = parse_size(now) if name == "image_size" else now
        now = os.fspath(now) if isinstance(now, os.PathLike) else now
        require(
            np.array_equal(now, was),
            f"--{name.replace('_', '-')} {now} conflicts with the run's {was}; leave it out, or "
            "start a new run from these weights with --init",
        )
    max_steps = options.get("max_steps", plan.recipe.max_steps)
    require_int("with this run, --max-steps", max_steps, max(1, header.step), 10**9)

    if data is None:
        require(origin.data is not None, "this run's data came from Python; give it the same again")
        data = origin.data or None
    dataset = load_data(data, plan.unet.image_size, plan.unet.channels)
    images, labels = dataset.images, None
    if plan.diffusion.class_names:
        labels, _ = classes_of(dataset.labels, dataset.class_names)
    difference = "as many, but other pixels, other labels or another order"
    if len(images) != origin.data_count:
        difference = f"{len(images):,}"
    require(
        (len(images), checksum(images, labels)) == (origin.data_count, origin.data_crc),
        f"the data has changed: the run had {origin.data_count:,} images and there are now "
        f"{difference}; restore them, or start a new run from these weights with --init",
    )
    save_every = options.get("save_every", origin.save_every)
    origin = replace(origin, data=source_of(data), save_every=save_every)
    plan = replace(plan, recipe=replace(plan.recipe, max_steps=max_steps))
    return Start(replace(header, plan=plan, origin=origin), images, labels, vectors)


def settings_of(header: Header) -> Options:
    """The value of each option that cannot change in a run."""
    unet, origin = header.plan.unet, header.origin
    settings = asdict(unet) | asdict(header.plan.diffusion) | asdict(header.plan.recipe)
    del settings["max_steps"]
    return settings | {
        "preset": origin.preset,
        "init": origin.init,
        "conditional": bool(unet.labels),
        "width": origin.width,
        "multipliers": [width / origin.width for width in unet.widths],
        "attention": sorted(unet.map_size(level)[0] for level in unet.attention_levels),
    }


def source_of(data: Any) -> str | None:
    if data is None or is_name(data):
        return data or ""
    return str(Path(data).expanduser().absolute()) if isinstance(data, str | os.PathLike) else None


def checksum(images: Array, labels: Array) -> int:
    crc = 0 if labels is None else zlib.crc32(labels.astype("<i8").data)
    for chunk in chunks(images):
        crc = zlib.crc32(np.ascontiguousarray(chunk).data, crc)
    return crc


def starting_state(start: Start, network: Network) -> State:
    """Empties `start.vectors`, so that a large model is not held twice."""
    vectors = {kind: network.ops.xp.array(start.vectors.pop(kind)) for kind in list(start.vectors)}
    if "ema" in vectors:
        return State(**vectors, step=start.header.step)
    if not vectors:
        params = network.layout.initial(start.header.plan.recipe.seed)
        if start.header.origin.preset == "small":
            quicken(network.layout.views(params))
        vectors["params"] = network.ops.xp.asarray(params)
    return State.starting_at(vectors["params"])
