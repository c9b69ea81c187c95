"""diffusers folders and hub names, read and written without PyTorch."""

import importlib
import json
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ..arrays import Array
from ..nn.config import UNetConfig
from ..nn.parameters import Layout
from ..nn.unet import UNet
from .config_json import Json, diffusion_from_json, diffusion_to_json, unet_from_json, unet_to_json
from .errors import UserError, blame_file, explaining, require
from .outputs import PathLike, new_folder
from .progress import say
from .settings import Diffusion, validate_model

WEIGHTS = "diffusion_pytorch_model.safetensors"
ANY_WEIGHTS = "diffusion_pytorch_model*.safetensors"  # also variants such as fp16, and shards
SCHEDULER = "scheduler_config.json"
INDEX = {
    "_class_name": "DDPMPipeline",
    "scheduler": ["diffusers", "DDPMScheduler"],
    "unet": ["diffusers", "UNet2DModel"],
}
RESAVE = (
    "with torch and diffusers installed, run DDPMPipeline.from_pretrained(MODEL, variant=V)"
    ".save_pretrained(NEW_FOLDER), where V is None, or 'bf16' for a file named *.bf16.*"
)
OLD_ATTENTION = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
NAMES = "_label_names"  # in the network's config.json; diffusers carries such keys along unread


def hub_extra(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        message = "diffusers models need the hub extra: pip install safetensors huggingface_hub"
        raise UserError(message) from error


def is_diffusers_folder(folder: Path) -> bool:
    return (folder / "config.json").exists() or (folder / "unet" / "config.json").exists()


def download(name: str) -> Path:
    """The model's folder in the hub's cache. Its settings are checked before its weights come."""
    fetch = hub_extra("huggingface_hub").snapshot_download
    hub_extra("safetensors")
    missing = "it is not on the disk or the Hugging Face hub; check the name and the connection"
    with explaining(f"cannot load {name}"), blame_file(missing):
        read_settings(Path(fetch(name, allow_patterns=["*.json"])))
        return Path(fetch(name, allow_patterns=[ANY_WEIGHTS, f"unet/{ANY_WEIGHTS}"]))


def read_json(path: Path) -> Json:
    with blame_file(f"{path.name} is missing, or not valid JSON"):
        return dict(json.loads(path.read_bytes()))


def read_settings(folder: Path) -> tuple[UNetConfig, Diffusion, Path, Path | None]:
    """Also the network's folder, and the scheduler's file. That may lie above a checkpoint."""
    inner = (folder / "unet" if (folder / "unet" / "config.json").exists() else folder).resolve()
    around = [inner, *inner.parents[:3]]
    for index in filter(Path.exists, (place / "model_index.json" for place in around[:2])):
        others = [part for part in read_json(index) if part not in INDEX and part[0] != "_"]
        require(not others, f"its pipeline needs {', '.join(others)}, which is not implemented")
    places = (place / below / SCHEDULER for place in around for below in ("", "scheduler"))
    scheduler = next(filter(Path.exists, places), None)
    with blame_file("its settings are not what diffusers writes"):
        config = read_json(inner / "config.json")
        unet = unet_from_json(config)
        names = tuple(config.get(NAMES, map(str, range(unet.labels))))
        diffusion = diffusion_from_json(read_json(scheduler) if scheduler else {}, names)
        validate_model(unet, diffusion)
    return unet, diffusion, inner, scheduler


def load_diffusers(folder: Path) -> tuple[UNetConfig, Diffusion, Array]:
    """`folder` is flat, or holds unet/, or is such a unet/ or unet_ema/."""
    unet, diffusion, inner, scheduler = read_settings(folder)
    params = read_weights(inner, unet)
    if scheduler is None:
        say(f"{folder} has no {SCHEDULER}; assuming eps and 1,000 linear betas, as diffusers does")
    elif not scheduler.is_relative_to(folder.resolve()):
        say(f"Using the scheduler in {scheduler.parent}")
    return unet, diffusion, params


def read_weights(folder: Path, unet: UNetConfig) -> Array:
    """From all shards of the plain weights, or else of the variant with the shortest name."""
    variants = {f: re.sub(r"-\d+-of-\d+", "", f.name) for f in sorted(folder.glob(ANY_WEIGHTS))}
    problem = f"it has no {WEIGHTS}. A pickled .bin is never opened, since it could run code"
    require(variants, f"{problem}; to convert one that you trust, {RESAVE}")
    params = np.empty(UNet(unet).layout.size, np.float32)
    views = their_views(UNet(unet).layout, params, len(unet.widths))
    for file in (f for f in variants if variants[f] == min(variants.values(), key=len)):
        problem = f"{file.name} is damaged; get it again"
        with blame_file(problem), hub_extra("safetensors").safe_open(file, "numpy") as stored:
            for key in stored.keys():
                problem = f"its weights are bfloat16, which NumPy lacks; {RESAVE}"
                require(stored.get_slice(key).get_dtype() != "BF16", problem)
                name = ".".join(OLD_ATTENTION.get(part, part) for part in key.split("."))
                tensor = stored.get_tensor(key)
                fits = name in views and views[name].shape == tensor.shape
                require(fits, f"its {name}, of shape {tensor.shape}, does not fit config.json")
                views.pop(name)[...] = tensor
    require(not views, f"its weights lack {min(views, default='')}; is one of their files missing?")
    require(np.isfinite(params).all(), "its weights hold NaN or infinite values")
    return params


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
    problem = f"cannot write {folder}; make room on its disk, or use another --out"
    try:
        with blame_file(problem), tempfile.TemporaryDirectory(dir=folder) as draft:
            for name, content in settings.items():
                Path(draft, name).parent.mkdir(exist_ok=True)
                text = json.dumps(content, indent=2, default=np.generic.item)
                Path(draft, name).write_text(text + "\n")
            safetensors.save_file(tensors, Path(draft, "unet", WEIGHTS), metadata={"format": "pt"})
            for part in list(Path(draft).iterdir()):
                part.rename(folder / part.name)
    finally:
        with suppress(OSError):
            folder.rmdir()  # which only an empty folder allows
    return folder


def their_names(name: str, levels: int) -> list[str]:
    """One name, or three for our q, k and v side by side."""
    # They number the levels on the way up from the bottom.
    name = re.sub(r"^up\.(\d+)", lambda match: f"up.{levels - 1 - int(match[1])}", name)
    for ours, theirs in (
        (r"^time\.dense", "time_embedding.linear_"),
        (r"^time\.label", "class_embedding"),
        (r"^norm_out", "conv_norm_out"),
        (r"^(down|up)\.(\d+)\.resample", r"\1_blocks.\2.\1samplers.0.conv"),
        (r"^(down|up)\.(\d+)\.(\d+)", r"\1_blocks.\2.resnets.\3"),
        (r"^middle", "mid_block.resnets"),
        (r"resnets\.(\d+)\.attention\.norm", r"attentions.\1.group_norm"),
        (r"resnets\.(\d+)\.attention\.out", r"attentions.\1.to_out.0"),
        (r"resnets\.(\d+)\.attention", r"attentions.\1"),
        (r"\.time\.", ".time_emb_proj."),
        (r"\.shortcut\.", ".conv_shortcut."),
    ):
        name = re.sub(ours, theirs, name)
    return [name.replace("qkv", f"to_{part}") for part in "qkv"] if "qkv" in name else [name]


def their_views(layout: Layout, flat: Array, levels: int) -> dict[str, Array]:
    """Views of the flat vector. Their weights are (out, in, ...) where ours are (..., in, out)."""
    views: dict[str, Array] = {}
    for name, tensor in layout.views(flat).items():
        if name != "time.label.weight":
            tensor = tensor.transpose(3, 2, 0, 1) if tensor.ndim == 4 else tensor.T
        if name.endswith("shortcut.weight"):
            tensor = tensor[..., None, None]
        names = their_names(name, levels)
        views.update(zip(names, np.split(tensor, len(names)), strict=True))
    return views
