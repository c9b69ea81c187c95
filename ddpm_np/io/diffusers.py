"""diffusers folders and hub names, read and written without PyTorch."""

import importlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..arrays import Array
from ..nn.config import UNetConfig
from ..nn.unet import UNet
from .diffusers_config import (
    NAMES,
    Json,
    diffusion_from_json,
    diffusion_to_json,
    unet_from_json,
    unet_to_json,
)
from .diffusers_names import from_their_tensors, their_views
from .errors import UserError, require
from .numpy_files import blame_file
from .outputs import PathLike, new_folder
from .progress import say
from .settings import Diffusion, validate_model

WEIGHTS = "diffusion_pytorch_model.safetensors"
SCHEDULER = "scheduler_config.json"
INDEX = {
    "_class_name": "DDPMPipeline",
    "scheduler": ["diffusers", "DDPMScheduler"],
    "unet": ["diffusers", "UNet2DModel"],
}


def hub_extra(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        message = "diffusers models need the hub extra: pip install safetensors huggingface_hub"
        raise UserError(message) from error


def is_diffusers_folder(folder: Path) -> bool:
    return (folder / "config.json").exists() or (folder / "unet" / "config.json").exists()


def download(name: str) -> Path:
    """The model's folder in the hub's cache. Only settings and safetensors are fetched."""
    hub = hub_extra("huggingface_hub")
    hub_extra("safetensors")
    try:
        return Path(
            hub.snapshot_download(name, allow_patterns=["*.json", WEIGHTS, f"unet/{WEIGHTS}"])
        )
    except Exception as error:  # the hub's and the HTTP client's errors share no base class
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"there is no model at {name}, and the Hugging Face hub gave none of that name "
            f"({reason}); check the name and the connection"
        ) from error


def read_json(path: Path) -> Json:
    with blame_file(f"{path.name} is not valid JSON"):
        return dict(json.loads(path.read_bytes()))


def load_diffusers(folder: Path) -> tuple[UNetConfig, Diffusion, Array]:
    """`folder` is flat, or holds unet/ and scheduler/, or is such a unet/."""
    unet_folder = folder / "unet" if (folder / "unet" / "config.json").exists() else folder
    root = unet_folder.resolve().parent if unet_folder.resolve().name == "unet" else folder
    if (root / "model_index.json").exists():
        index = read_json(root / "model_index.json")
        others = [part for part in index if part not in INDEX and part[0] != "_"]
        require(
            not others, f"its pipeline also needs {', '.join(others)}, which is not implemented"
        )

    places = unet_folder / SCHEDULER, root / "scheduler" / SCHEDULER
    scheduler = next((read_json(path) for path in places if path.exists()), None)
    with blame_file("its settings are not what diffusers writes"):
        config = read_json(unet_folder / "config.json")
        unet = unet_from_json(config)
        class_names = tuple(config.get(NAMES, map(str, range(unet.labels))))
        diffusion = replace(diffusion_from_json(scheduler or {}), class_names=class_names)
        validate_model(unet, diffusion)
    require(
        (unet_folder / WEIGHTS).exists(),
        f"it has no {WEIGHTS}, and a pickled .bin is never opened, since it could run code. To "
        "convert one that you trust, with torch and diffusers installed, run "
        "DDPMPipeline.from_pretrained(MODEL).save_pretrained(NEW_FOLDER)",
    )
    with blame_file(f"{WEIGHTS} is damaged, or not in float16, float32 or float64"):
        tensors = hub_extra("safetensors.numpy").load_file(unet_folder / WEIGHTS)
    params = from_their_tensors(tensors, UNet(unet).layout, len(unet.widths))
    if scheduler is None:
        say(f"{folder} has no {SCHEDULER}; assuming eps and 1,000 linear betas, as diffusers does")
    return unet, diffusion, params


def save_diffusers(
    out: PathLike | None, unet: UNetConfig, diffusion: Diffusion, params: Array
) -> Path:
    safetensors = hub_extra("safetensors.numpy")
    names = {NAMES: diffusion.class_names} if diffusion.class_names else {}
    settings = {
        "unet/config.json": unet_to_json(unet) | names,
        f"scheduler/{SCHEDULER}": diffusion_to_json(diffusion),
        "model_index.json": INDEX,
    }
    views = their_views(UNet(unet).layout, params, len(unet.widths))
    tensors = {name: np.ascontiguousarray(view) for name, view in views.items()}
    folder = new_folder(out, "runs")
    for name, content in settings.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content, indent=2, default=np.generic.item) + "\n")
    safetensors.save_file(tensors, folder / "unet" / WEIGHTS, metadata={"format": "pt"})
    return folder
