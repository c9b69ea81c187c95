"""Finding a model, and taking it to a device, into another network, or to a diffusers folder."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from ..arrays import Array
from ..io.checkpoint import FILE_NAME, load_checkpoint
from ..io.diffusers import download, is_diffusers_folder, load_diffusers, save_diffusers
from ..io.errors import UserError, explaining, require
from ..io.outputs import PathLike, require_unused
from ..io.progress import say
from ..io.settings import Diffusion, Plan
from ..nn.config import UNetConfig
from ..nn.unet import UNet
from .device import select_backend
from .model import Model
from .options import MACHINE, taking

Source = Model | PathLike | None
Contents = tuple[UNetConfig, Diffusion, Array]


@taking(*MACHINE)
def load(model: Source = None, *, ema: bool = True, ranks: Any = None, **machine: Any) -> Model:
    """A run folder, checkpoint, diffusers folder or hub name. By default, the newest run."""
    if isinstance(model, Model):
        return model
    return Model(*read_model(model, ema), select_backend(ranks=ranks, **machine))


@taking()
def export(model: Source = None, *, out: PathLike | None = None, ema: bool = True) -> Path:
    """Write a folder that diffusers' DDPMPipeline.from_pretrained loads, and return it."""
    require_unused(out)
    folder = save_diffusers(out, *read_model(model, ema))
    say(f"Wrote {folder}")
    return folder


def read_model(model: Source, ema: bool = True) -> Contents:
    if isinstance(model, Model):
        return model.unet.config, model.diffusion, model.backend.to_host(model.params)
    path = locate(model)
    if path.suffix in (".safetensors", ".bin") and is_diffusers_folder(path.parent):
        raise UserError(f"{path} is only the weights; give their folder, {path.parent}")
    if is_diffusers_folder(path):
        with explaining(f"cannot load {model}"):
            require(ema, "it has one set of weights only; leave out --no-ema")
            return load_diffusers(path)
    if path.is_dir():
        path /= FILE_NAME
        require(path.exists(), f"{model} holds no {FILE_NAME} and no diffusers config.json")
    kind = "ema" if ema else "params"
    plan, vectors = load_checkpoint(path, kind)
    require(plan.step, f"{path} is from before the first step; let the run go on, or --resume it")
    return plan.unet, plan.diffusion, vectors[kind]


def model_name(model: Source) -> str | None:
    return "a model in memory" if isinstance(model, Model) else str(model) if model else None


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


def newest_run() -> Path:
    found = list(Path("runs").glob(f"*/{FILE_NAME}"))
    require(found, "there is no run under runs/; train one first, or name a folder")
    newest = max(found, key=lambda path: path.stat().st_mtime_ns).parent
    say(f"Using the newest run, {newest}")
    return newest


def locate(model: PathLike | None) -> Path:
    if model is None:
        return newest_run()
    path = Path(model).expanduser()
    if path.exists():
        return path
    # A mistyped local path must not become a question to the hub.
    hub_name = isinstance(model, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model)
    local = path.parent.exists() or path.parent.name == "runs" or path.suffix == ".npz"
    kinds = "a run, a checkpoint, a diffusers folder, or a hub name such as google/ddpm-cifar10-32"
    require(hub_name and not local, f"there is no model at {model}; give {kinds}")
    return download(str(model))
