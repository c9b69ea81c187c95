"""The checkpoint: one .npz of named float32 tensors and a JSON header. Nothing is pickled."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..arrays import Array
from ..nn.config import UNetConfig
from ..nn.parameters import Layout
from ..nn.unet import UNet
from ..presets import Plan
from ..training import Recipe
from .errors import UserError, require
from .machine import require_memory
from .numpy_files import blame_file, read_member
from .outputs import atomic_write
from .settings import Diffusion, validate_model, validate_recipe

FILE_NAME = "checkpoint.npz"
VERSION = 2  # version 1 lacks a few settings, whose defaults are what it meant
VECTORS = ("params", "ema", "m", "v")


@dataclass(frozen=True)
class Origin:
    """Where a run came from, so that it can be resumed with no flags, and only on the same data."""

    preset: str
    width: int  # as --width counts it
    save_every: int
    init: str | None
    data: str | None  # a path or a name; "" for the bundled images; None for an array in memory
    data_count: int
    data_crc: int


@dataclass(frozen=True)
class Header:
    plan: Plan
    origin: Origin
    step: int = 0
    seconds: float = 0.0  # of training so far


def save_checkpoint(path: Path, header: Header, layout: Layout, vectors: dict[str, Array]) -> None:
    fields = {"format": "ddpm_np", "version": VERSION, **asdict(header)}
    tensors: dict[str, Array] = {"header": json.dumps(fields, default=np.generic.item)}
    for kind in VECTORS:
        tensors |= {f"{kind}/{name}": view for name, view in layout.views(vectors[kind]).items()}
    with atomic_write(path) as file:
        np.savez(file, **tensors)


def load_checkpoint(path: Path, *kinds: str) -> tuple[Header, dict[str, Array]]:
    """The header, and the flat vectors that are asked for by name."""
    try:
        with blame_file("it is cut short, damaged or not a checkpoint; use another copy"):
            with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
                require("header" in archive, "it is not a ddpm_np checkpoint; train.py writes one")
                header = read_header(json.loads(read_member(archive, "header").item()))
                layout = UNet(header.plan.unet).layout
                require_memory(4 * layout.size * len(kinds), "its weights", "use a larger machine")
                return header, {kind: read_vector(archive, kind, layout) for kind in kinds}
    except UserError as error:
        raise UserError(f"cannot load {path}: {error}") from error


def read_header(fields: dict[str, Any]) -> Header:
    version = fields["version"]
    require(version in (1, VERSION), f"its format is version {version}; upgrade ddpm_np to read it")

    def part(name: str) -> dict[str, Any]:
        return {k: tuple(v) if isinstance(v, list) else v for k, v in fields["plan"][name].items()}

    plan = Plan(
        UNetConfig(**part("unet")), Diffusion(**part("diffusion")), Recipe(**part("recipe"))
    )
    validate_model(plan.unet, plan.diffusion)
    validate_recipe(plan.recipe, plan.diffusion)
    return Header(plan, Origin(**fields["origin"]), int(fields["step"]), float(fields["seconds"]))


def read_vector(archive: Any, kind: str, layout: Layout) -> Array:
    flat = np.empty(layout.size, np.float32)
    for name, view in layout.views(flat).items():
        tensor = read_member(archive, f"{kind}/{name}")
        require(tensor.shape == view.shape, f"{name} is {tensor.shape}, but should be {view.shape}")
        require(np.isfinite(tensor).all(), f"{name} holds NaN or infinite values")
        view[...] = tensor
    return flat
