"""Finding a model, putting it on a device, and exporting it."""

import re
from pathlib import Path

from ..arrays import Array
from ..io.checkpoint import FILE_NAME, load_checkpoint
from ..io.diffusers import download, is_diffusers_folder, load_diffusers, save_diffusers
from ..io.errors import UserError, require
from ..io.outputs import PathLike, require_unused
from ..io.progress import say
from ..io.settings import Diffusion
from ..model import Model
from ..nn.config import UNetConfig
from ..processes import make_network
from ..ranks import Alone

Source = Model | PathLike | None
Contents = tuple[UNetConfig, Diffusion, Array]


def load(
    model: PathLike | None = None,
    *,
    device: str = "auto",
    threads: int | None = None,
    precision: str | None = None,
    ema: bool = True,
) -> Model:
    """A run folder, checkpoint, diffusers folder or hub name. By default, the newest run."""
    return load_on(Alone(), model, device, threads, precision, ema)


def load_on(
    ranks: Alone,
    model: Source,
    device: str = "auto",
    threads: int | None = None,
    precision: str | None = None,
    ema: bool = True,
) -> Model:
    if isinstance(model, Model):
        return model
    unet, diffusion, params = read_model(model, ema)
    network = make_network(unet, ranks.select_ops(device, threads, precision))
    return Model(network, diffusion, params)


def export(model: Source = None, *, out: PathLike | None = None, ema: bool = True) -> Path:
    """Write a folder that diffusers' DDPMPipeline.from_pretrained loads, and return it."""
    require_unused(out)
    folder = save_diffusers(out, *read_model(model, ema))
    say(f"Wrote {folder}")
    return folder


def read_model(model: Source, ema: bool = True) -> Contents:
    if isinstance(model, Model):
        return model.network.config, model.diffusion, model.ops.to_host(model.params)
    path = locate(model)
    if path.suffix in (".safetensors", ".bin") and is_diffusers_folder(path.parent):
        raise UserError(f"{path} is only the weights; give their folder, {path.parent}")
    if is_diffusers_folder(path):
        try:
            require(ema, "it has one set of weights only; leave out --no-ema")
            return load_diffusers(path)
        except UserError as error:
            raise UserError(f"cannot load {model}: {error}") from error
    if path.is_dir():
        path /= FILE_NAME
        require(path.exists(), f"{model} holds no {FILE_NAME} and no diffusers config.json")
    kind = "ema" if ema else "params"
    header, vectors = load_checkpoint(path, kind)
    require(header.step, f"{path} is from before the first step; let the run go on, or --resume it")
    return header.plan.unet, header.plan.diffusion, vectors[kind]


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
    require(
        hub_name and not local,
        f"there is no model at {model}; give a run folder, a checkpoint, a diffusers folder, "
        "or a hub name such as google/ddpm-cifar10-32",
    )
    return download(str(model))
