"""Every option, declared once: as a flag of the commands, and as a keyword of their functions."""

from argparse import BooleanOptionalAction
from collections.abc import Callable
from functools import partial
from typing import Any

from ..extensions.objectives import LOSSES
from ..extensions.targets import TARGETS
from ..io import errors
from ..io.download import PUBLISHED
from ..io.settings import VARIANCES
from ..schedule import SCHEDULES
from .presets import PRESETS, Options
from .route import SAMPLERS, SPACINGS

SOURCES = f"image folder, .npy, .npz, IDX or CIFAR-10 files, or {', '.join(PUBLISHED)}"
PRECISIONS = ["fp32", "fp16"]


class Option:
    """`allowed` is a table of names, or a number's (lowest, highest). `how` is for argparse."""

    def __init__(self, usage: str, help: str, allowed: Any = None, **how: Any) -> None:
        self.flag, _, value = usage.partition(" ")
        self.name = how.get("dest", self.flag[2:].replace("-", "_"))
        self.check: Callable[..., None] | None = how.pop("check", None)
        if isinstance(allowed, tuple):
            how["type"] = type(allowed[1])
            check = errors.require_int if how["type"] is int else errors.require_number
            self.check = partial(check, low=allowed[0], high=allowed[1])
        elif allowed:
            how["choices"], self.check = allowed, partial(errors.require_choice, choices=allowed)
        switch = {} if "choices" in how else {"action": "store_true"}
        self.how: Options = ({"metavar": value} if value else switch) | how | {"help": help}


def taking(*options: Option) -> Any:
    """Makes these the keywords of a function, checked before it runs."""
    return errors.checked({o.name: o.check and partial(o.check, o.flag) for o in options})


def only(options: list[Option], given: Options) -> Options:
    return {option.name: given[option.name] for option in options if option.name in given}


def numbers(text: str) -> list[int]:
    return [] if text.lower() in ("", "none") else [int(part) for part in text.split(",")]


POSITIVE: Options = {"type": float, "check": errors.require_positive}
FRACTION: Options = {"type": float, "check": errors.require_fraction}
SEED = Option("--seed N", "default: 0", (0, 2**63 - 1))
VARIANCE = Option("--variance", "default: the model's, but large only for T steps", VARIANCES)
MACHINE = [
    Option("--device", "default: auto, which takes a GPU if there is one", ["auto", "gpu", "cpu"]),
    Option("--threads N", "CPU threads (default: all cores)", (1, 1024)),
    Option("--precision", "of activations on a GPU (default: fp16)", PRECISIONS),
    Option("--reference", "run the plain operations of nn/, more slowly"),
]
TRAINING = [
    Option("--data PATH|NAME", f"{SOURCES} (default: bundled Fashion-MNIST)"),
    Option("--preset", "default: small; the others are the paper's", PRESETS),
    Option("--out DIR", "default: a new folder under runs/"),
    Option("--resume DIR", "carry on a run (default: newest)", nargs="?", const=True),
    Option("--dry-run", "read the data, estimate time and memory, and stop"),
    Option("--init MODEL", "fine-tune this model, in place of a new one"),
    Option("--image-size N|HxW", "default: the images' own up to 64, otherwise 32"),
    Option("--channels 1|3", "default: 1 if all images are grey", type=int),
]
RUN = [
    Option("--max-steps N", "the length of the run", (1, 10**9)),
    Option("--minutes M", "plan a run of this length, network and all", (0.01, 1e6)),
    Option("--max-minutes M", "save and stop after this long", **POSITIVE),
    Option("--batch-size N", "images a step", (1, 2**16)),
    Option("--lr LR", "the peak learning rate", **POSITIVE),
    Option("--optimizer", "default: adam; muon learns faster", ["adam", "muon"]),
    Option("--ema-decay D", "the most that the ramped decay reaches", **FRACTION),
    Option("--save-every N", "steps between previews", (1, 10**9)),
    Option("--snapshots", "keep the weights of each preview"),
    Option("--hold-out N", "images kept out, to measure on; 0 for none", type=int),
    Option("--flip", "mirror half of the images", action=BooleanOptionalAction),
]
NETWORK = [
    Option("--width N", "base number of channels", (4, 1024)),
    Option("--multipliers 1,2,2", "of the width, one for each level", type=numbers),
    Option("--blocks N", "residual blocks a level", type=int),
    Option("--attention 16", "heights of maps with attention, or none", type=numbers),
    Option("--dropout P", "in each residual block", type=float),
    Option("--timesteps T", "steps of the forward process", type=int),
    Option("--schedule", "how the noise grows", choices=SCHEDULES),  # from Python, or the betas
    Option("--predict", "what the network outputs (default: eps)", TARGETS),
    Option("--loss", "default: simple; vlb is the bound; hybrid learns variance", LOSSES),
    Option("--conditional", "learn classes, from labels or sub-folders"),
]
MODEL = [
    Option("--model MODEL", "run, checkpoint, diffusers folder or hub name (default: newest run)"),
    Option("--no-ema", "raw weights, not their average", dest="ema", action="store_false"),
    Option("--out DIR", "default: a new folder under samples/, or for export under runs/"),
]
TRAJECTORY = Option("--trajectory", "also draw x_t and the predicted x_0 over time")
SAMPLING = [
    Option("--num-samples N", "default: 16", (1, 10**7)),
    Option("--batch-size N", "images at a time (default: fits the device)", (1, 2**16)),
    Option("--steps N", "network calls, 1..T (default: T)", type=int),
    Option("--sampler", "default: ancestral", SAMPLERS),
    VARIANCE,
    Option("--eta ETA", "DDIM's noise, from 0 (the default) to 1", (0, 1.0)),
    Option("--spacing", "of the timesteps (default: uniform; dpm++: logsnr)", SPACINGS),
    Option("--noise FILE.npy", "start from these x_T, N x H x W x C"),
    Option("--class NAME|INDEX", "of a --conditional model (default: each in turn)", dest="class_"),
    Option("--guidance W", "default: 1; more keeps closer to the class", (0, 100.0)),
]
EDITING = [
    Option("--edit IMAGE", "noise this image, and denoise it again"),
    Option("--strength S", "how far --edit goes, 0 to 1 (default: 0.5)", (0, 1.0)),
    Option("--inpaint IMAGE", "fill in a part of this image"),
    Option("--mask MASK", "white where --inpaint is to fill in"),
    Option("--upscale IMAGE", "enlarge this small image to the model's size"),
    Option("--resample N", "N passes over fewer steps, for a better join", type=int),
    Option("--interpolate IMAGE", "make a path between two image files", nargs=2),
]
EVALUATION = [
    Option("--data PATH|NAME", f"{SOURCES}; its test set, if any", required=True),
    Option("--samples PATH", "also measure how far these are from the data"),
    Option("--num-images N", "use only the first N", (1, 10**9)),
    VARIANCE,
    Option("--exact", "sum all T terms an image, in place of five"),
]
