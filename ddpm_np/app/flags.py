"""The flags of each command. They arrive as keywords of the Python function of the same name."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from .. import __version__
from ..extensions.objectives import LOSSES
from ..extensions.targets import TARGETS
from ..io.download import PUBLISHED
from ..io.errors import UserError
from ..io.settings import VARIANCES
from ..schedule import SCHEDULES
from .device import DEVICES, PRECISIONS
from .presets import OPTIMIZERS, PRESETS
from .route import SAMPLERS, SPACINGS

DATA_HELP = f"image folder, .npy, .npz, IDX or CIFAR-10 files, or {', '.join(PUBLISHED)}"


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # A flag that is left out is not passed on, so defaults stand in one place: the functions.
        super().__init__(argument_default=argparse.SUPPRESS, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see {self.prog} --help)")


def numbers(text: str) -> list[int]:
    return [] if text.lower() in ("", "none") else [int(part) for part in text.split(",")]


def add_common(parser: Parser) -> None:
    add = parser.add_argument_group("machine").add_argument
    add("--device", choices=DEVICES, help="default: auto, which takes a GPU if there is one")
    add("--threads", type=int, metavar="N", help="CPU threads (default: all cores)")
    add("--precision", choices=PRECISIONS, help="of activations on a GPU (default: fp16)")
    add("--reference", action="store_true", help="run the plain operations of nn/, more slowly")
    add("--seed", type=int, metavar="N", help="default: 0")


def add_train(parser: Parser) -> None:
    add = parser.add_argument
    add("--data", metavar="PATH|NAME", help=f"{DATA_HELP} (default: bundled Fashion-MNIST)")
    add("--preset", choices=PRESETS, help="default: small; the others are the paper's")
    add("--out", metavar="DIR", help="default: a new folder under runs/")
    add("--resume", nargs="?", const=True, metavar="DIR", help="carry on a run (default: newest)")
    add("--dry-run", action="store_true", help="read the data, estimate time and memory, and stop")
    add("--init", metavar="MODEL", help="fine-tune this model, in place of a new one")
    add("--image-size", metavar="N|HxW", help="default: the images' own up to 64, otherwise 32")
    add("--channels", type=int, choices=(1, 3), help="default: 1 if all images are grey")

    add = parser.add_argument_group("the run (defaults come from the preset)").add_argument
    add("--max-steps", type=int, metavar="N", help="the length of the run")
    add("--minutes", type=float, metavar="M", help="plan a run of this length, network and all")
    add("--max-minutes", type=float, metavar="M", help="save and stop after this long")
    add("--batch-size", type=int, metavar="N", help="images a step")
    add("--lr", type=float, help="the peak learning rate")
    add("--optimizer", choices=OPTIMIZERS, help="default: adam; muon learns faster")
    add("--ema-decay", type=float, metavar="D", help="the most that the ramped decay reaches")
    add("--save-every", type=int, metavar="N", help="steps between previews")
    add("--snapshots", action="store_true", help="keep the weights of each preview")
    add("--hold-out", type=int, metavar="N", help="images kept out, to measure on; 0 for none")
    add("--flip", action=argparse.BooleanOptionalAction, help="mirror half of the images")

    add = parser.add_argument_group("the model (defaults come from the preset)").add_argument
    add("--width", type=int, metavar="N", help="base number of channels")
    add("--multipliers", type=numbers, metavar="1,2,2", help="of the width, one for each level")
    add("--blocks", type=int, metavar="N", help="residual blocks a level")
    add("--attention", type=numbers, metavar="16", help="heights of maps with attention, or none")
    add("--dropout", type=float, metavar="P", help="in each residual block")
    add("--timesteps", type=int, metavar="T", help="steps of the forward process")
    add("--schedule", choices=SCHEDULES, help="how the noise grows")
    add("--predict", choices=TARGETS, help="what the network outputs (default: eps)")
    add("--loss", choices=LOSSES, help="default: simple; vlb is the bound; hybrid learns variance")
    add("--conditional", action="store_true", help="learn classes, from labels or sub-folders")


def add_model(parser: Parser, parent: str) -> None:
    add = parser.add_argument
    add("--model", help="run folder, checkpoint, diffusers folder or hub name (default: newest)")
    add("--no-ema", dest="ema", action="store_false", help="raw weights, not their average")
    add("--out", metavar="DIR", help=f"default: a new folder under {parent}/")


def add_sample(parser: Parser) -> None:
    add_model(parser, "samples")
    add = parser.add_argument
    add("--num-samples", type=int, metavar="N", help="default: 16")
    add("--batch-size", type=int, metavar="N", help="images at a time (default: fits the device)")
    add("--steps", type=int, metavar="N", help="network calls, 1..T (default: T)")
    add("--sampler", choices=SAMPLERS, help="default: ancestral")
    add("--variance", choices=VARIANCES, help="default: the model's, but large only for T steps")
    add("--eta", type=float, help="DDIM's noise, from 0 (the default) to 1")
    add("--spacing", choices=SPACINGS, help="of the timesteps (default: uniform; dpm++: logsnr)")
    add("--noise", metavar="FILE.npy", help="start from these x_T, N x H x W x C")
    add("--trajectory", action="store_true", help="also draw x_t and the predicted x_0 over time")

    add = parser.add_argument_group("classes (for a model trained with --conditional)").add_argument
    add("--class", dest="class_", metavar="NAME|INDEX", help="default: each class in turn")
    add("--guidance", type=float, metavar="W", help="default: 1; more keeps closer to the class")

    add = parser.add_argument_group("starting from your own images").add_argument
    add("--edit", metavar="IMAGE", help="noise this image, and denoise it again")
    add("--strength", type=float, metavar="S", help="how far --edit goes, 0 to 1 (default: 0.5)")
    add("--inpaint", metavar="IMAGE", help="fill in a part of this image")
    add("--mask", metavar="MASK", help="white where --inpaint is to fill in")
    add("--upscale", metavar="IMAGE", help="enlarge this small image to the model's size")
    add("--resample", type=int, metavar="N", help="N passes over fewer steps, for a better join")
    add("--interpolate", nargs=2, metavar=("A", "B"), help="make a path between two image files")


def add_evaluate(parser: Parser) -> None:
    add_model(parser, "samples")
    add = parser.add_argument
    add("--data", metavar="PATH|NAME", required=True, help=f"{DATA_HELP}; its test set, if any")
    add("--samples", metavar="PATH", help="also measure how far these are from the data")
    add("--num-images", type=int, metavar="N", help="use only the first N")
    add("--variance", choices=VARIANCES, help="default: the model's")
    add("--exact", action="store_true", help="sum all T terms an image, in place of five")


COMMANDS: dict[str, tuple[str, Callable[[Parser], None]]] = {
    "train": ("Train a diffusion model.", add_train),
    "sample": ("Make images with a trained model.", add_sample),
    "evaluate": ("Measure a model's bits per dimension, and its samples' distance.", add_evaluate),
    "export": ("Write a model as a diffusers folder.", lambda parser: add_model(parser, "runs")),
    "check": ("Test every backward pass and fast operation on this machine.", lambda _: None),
}


def parse(arguments: Sequence[str], script: str | None) -> dict[str, Any]:
    """The flags and the "command", which is the `script`'s or else the first argument."""
    parser = Parser(prog="ddpm-np", description="Denoising diffusion from scratch.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, help="each has its own --help")
    for name, (text, add_flags) in COMMANDS.items():
        prog = f"{name}.py" if script else f"ddpm-np {name}"
        add_flags(commands.add_parser(name, prog=prog, help=text, description=text))
        add_common(commands.choices[name])
    options, unknown = parser.parse_known_args([script, *arguments] if script else arguments)
    if unknown:  # so that the message names the command's help
        commands.choices[options.command].error(f"unrecognized arguments: {' '.join(unknown)}")
    return vars(options)
