"""The checkpoint: one .npz of named float32 tensors and a JSON header. Nothing is pickled."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ..arrays import Array
from ..nn.config import UNetConfig
from ..nn.parameters import Layout
from ..nn.unet import UNet
from ..schedule import SCHEDULES
from ..training import Recipe
from .errors import blame_file, explaining, require
from .machine import require_memory
from .numpy_files import read_member
from .outputs import atomic_write
from .settings import Diffusion, Plan, validate_model

FILE_NAME = "checkpoint.npz"
VERSION = 3  # 1 and 2 lack a few settings, whose defaults are what they meant
PARTS = ("unet", "diffusion", "recipe")
VECTORS = ("params", "ema", "m", "v")


def save_checkpoint(path: Path, plan: Plan, layout: Layout, vectors: dict[str, Array]) -> None:
    origin = asdict(plan)
    header = {"format": "ddpm_np", "version": VERSION, "origin": origin}
    header |= {name: origin.pop(name) for name in ("step", "seconds")}
    header["plan"] = {name: origin.pop(name) for name in PARTS}
    tensors: dict[str, Array] = {"header": json.dumps(header, default=np.generic.item)}
    tensors["betas"] = plan.diffusion.betas()
    for kind, vector in vectors.items():
        tensors |= {f"{kind}/{name}": view for name, view in layout.views(vector).items()}
    with atomic_write(path) as file:
        np.savez(file, **tensors)


def load_checkpoint(path: Path, *kinds: str) -> tuple[Plan, dict[str, Array]]:
    """The plan, and the flat vectors that are asked for by name."""
    damaged = blame_file("it is cut short, damaged or not a checkpoint; use another copy")
    with explaining(f"cannot load {path}"), damaged:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            require("header" in archive, "it is not a ddpm_np checkpoint; train.py writes one")
            plan = read_header(archive)
            whole = set(kinds) <= {"ema"} or "params/conv_in.bias" in archive
            require(whole, "it is a snapshot, which holds the EMA weights only")
            layout = UNet(plan.unet).layout
            require_memory(4 * layout.size * len(kinds), "its weights", "use a larger machine")
            return plan, {kind: read_vector(archive, kind, layout) for kind in kinds}


def read_header(archive: Any) -> Plan:
    fields = json.loads(read_member(archive, "header").item())
    version = fields["version"]
    require(0 < version <= VERSION, f"its format is version {version}; upgrade ddpm_np to read it")
    unet, diffusion, recipe = (fields["plan"][name] for name in PARTS)
    for part in (unet, diffusion):
        part |= {name: tuple(value) for name, value in part.items() if isinstance(value, list)}
    if version > 2:  # the code that reads it may lack the schedule, or have changed it
        betas, named = read_member(archive, "betas"), SCHEDULES.get(diffusion["schedule"])
        if not (named and np.allclose(named(len(betas)), betas, rtol=1e-6, atol=0)):
            diffusion["schedule"] = tuple(betas.tolist())
    origin = {"offset_noise": recipe.pop("offset_noise", 0.0)} | fields["origin"]
    origin |= {"step": int(fields["step"]), "seconds": float(fields["seconds"])}
    plan = Plan(UNetConfig(**unet), Diffusion(**diffusion), Recipe(**recipe), **origin)
    validate_model(plan.unet, plan.diffusion)
    return plan


def read_vector(archive: Any, kind: str, layout: Layout) -> Array:
    flat = np.empty(layout.size, np.float32)
    for name, view in layout.views(flat).items():
        tensor = read_member(archive, f"{kind}/{name}")
        require(tensor.shape == view.shape, f"{name} is {tensor.shape}, but should be {view.shape}")
        require(np.isfinite(tensor).all(), f"{name} holds NaN or infinite values")
        view[...] = tensor
    return flat
