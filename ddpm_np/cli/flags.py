"""The flags of each command. They arrive as keywords of the Python function of the same name."""

import argparse
from typing import Any, NoReturn

from ..extensions.objectives import LOSSES
from ..extensions.targets import TARGETS
from ..io.download import PUBLISHED
from ..io.errors import UserError
from ..io.settings import VARIANCES
from ..ops.device import DEVICES, PRECISIONS
from ..presets import PRESETS
from ..samplers import SAMPLERS, SPACINGS
from ..schedule import SCHEDULES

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
    add("--seed", type=int, metavar="N", help="default: 0")


def add_train(parser: Parser) -> None:
    add = parser.add_argument
    add(
        "--data",
        metavar="PATH|NAME",
        help=f"{DATA_HELP} (default: the bundled Fashion-MNIST subset)",
    )
    add("--preset", choices=PRESETS, help="default: small; the others are the paper's")
    add("--out", metavar="DIR", help="default: a new folder under runs/")
    add("--resume", nargs="?", const=True, metavar="DIR", help="carry on a run (default: newest)")
    add("--dry-run", action="store_true", help="read the data, estimate time and memory, and stop")
    add("--init", metavar="MODEL", help="fine-tune this model, in place of a new one")
    add("--image-size", metavar="N|HxW", help="default: the images' own up to 64, otherwise 32")
    add("--channels", type=int, choices=(1, 3), help="default: 1 if all images are grey")

    add = parser.add_argument_group("the run (defaults come from the preset)").add_argument
    add("--max-steps", type=int, metavar="N", help="small: 3000, or more if five minutes allow")
    add("--max-minutes", type=float, metavar="M", help="save and stop after this long")
    add("--batch-size", type=int, metavar="N", help="images a step")
    add("--lr", type=float, help="Adam's peak learning rate")
    add("--ema-decay", type=float, metavar="D", help="the most that the ramped decay reaches")
    add("--save-every", type=int, metavar="N", help="steps between checkpoints and previews")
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
    add_common(parser)


def add_model(parser: Parser, parent: str) -> None:
    add = parser.add_argument
    add(
        "--model", help="run folder, checkpoint, diffusers folder or hub name (default: newest run)"
    )
    add("--no-ema", dest="ema", action="store_false", help="raw weights, not their average")
    add("--out", metavar="DIR", help=f"default: a new folder under {parent}/")


def add_sample(parser: Parser) -> None:
    add_model(parser, "samples")
    add = parser.add_argument
    add("--num-samples", type=int, metavar="N", help="default: 16")
    add("--batch-size", type=int, metavar="N", help="images at a time (default: fits the device)")
    add("--steps", type=int, metavar="N", help="network calls, 1..T (default: T)")
    add("--sampler", choices=SAMPLERS, help="default: ancestral")
    add(
        "--variance",
        choices=VARIANCES,
        help="default: the model's; small below T steps, unless learned",
    )
    add("--eta", type=float, help="DDIM's noise, from 0 (the default) to 1")
    add("--spacing", choices=SPACINGS, help="of the timesteps (default: uniform; dpm++: logsnr)")
    add("--noise", metavar="FILE.npy", help="start from these x_T, N x H x W x C")
    add("--trajectory", action="store_true", help="also draw x_t and the predicted x_0 over time")

    add = parser.add_argument_group("classes (for a model trained with --conditional)").add_argument
    add("--class", dest="class_", metavar="NAME|INDEX", help="default: each class in turn")
    add("--guidance", type=float, metavar="W", help="default: 1; more keeps closer to the class")

    add = parser.add_argument_group("starting from your own images").add_argument
    add("--inpaint", metavar="IMAGE", help="fill in a part of this image")
    add("--mask", metavar="MASK", help="white where --inpaint is to fill in")
    add("--upscale", metavar="IMAGE", help="enlarge this small image to the model's size")
    add("--resample", type=int, metavar="N", help="N passes over fewer steps, for a better join")
    add("--interpolate", nargs=2, metavar=("A", "B"), help="make a path between two image files")
    add_common(parser)


def add_evaluate(parser: Parser) -> None:
    add_model(parser, "samples")
    add = parser.add_argument
    add("--data", metavar="PATH|NAME", required=True, help=f"{DATA_HELP}; its test set, if any")
    add("--num-images", type=int, metavar="N", help="use only the first N")
    add("--variance", choices=VARIANCES, help="default: the model's")
    add("--exact", action="store_true", help="sum all T terms an image, in place of five")
    add_common(parser)


def add_export(parser: Parser) -> None:
    add_model(parser, "runs")
    add_common(parser)


COMMANDS = {
    "train": ("Train a diffusion model.", add_train),
    "sample": ("Make images with a trained model.", add_sample),
    "evaluate": ("Measure a model's bits per dimension on some images.", add_evaluate),
    "export": ("Write a model as a diffusers folder.", add_export),
    "check": ("Test every backward pass and fast operation on this machine.", add_common),
}


def command_parser(command: str, prog: str) -> Parser:
    description, add_flags = COMMANDS[command]
    parser = Parser(prog=prog, description=description)
    add_flags(parser)
    return parser
