"""The entry point of train.py, sample.py and ddpm-np."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

os.environ.setdefault("VECLIB_MAXIMUM_THREADS", "1")  # before macOS 15, only this limits Accelerate

import ddpm_np

from ..io.errors import UserError, require
from ..io.progress import Screen
from . import options
from .launcher import slurm_tasks, world

COMMANDS = {
    "train": "Train a diffusion model.",
    "sample": "Make images with a trained model.",
    "evaluate": "Measure a model's bits per dimension, and its samples' distance.",
    "export": "Write a model as a diffusers folder.",
    "check": "Test every backward pass and fast operation on this machine.",
}
GROUPS = [  # of flags: the commands that have them, and their title in --help
    ("train", "the data and the folder", options.TRAINING),
    ("train", "the run (defaults come from the preset)", options.RUN),
    ("train", "the model (defaults come from the preset)", options.NETWORK),
    ("sample evaluate export", "the model and the folder", options.MODEL),
    ("sample", "sampling", [*options.SAMPLING, options.TRAJECTORY]),
    ("sample", "starting from your own images", options.EDITING),
    ("evaluate", "measuring", options.EVALUATION),
    (" ".join(COMMANDS), "machine", [*options.MACHINE, options.SEED]),
]


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see {self.prog} --help)")


def parse(arguments: Sequence[str], script: str | None) -> tuple[str, dict[str, Any]]:
    """The command, which is the `script`'s or else the first argument, and its flags."""
    parser = Parser("ddpm-np", description="Denoising diffusion from scratch.")
    parser.add_argument("--version", action="version", version=ddpm_np.__version__)
    commands = parser.add_subparsers(dest="command", required=True, help="each has its own --help")
    for name, text in COMMANDS.items():
        commands.add_parser(name, help=text)
    name = script or parser.parse_args(arguments[:1]).command
    prog = f"{name}.py" if script else f"ddpm-np {name}"
    parser = Parser(prog, description=COMMANDS[name], allow_abbrev=False)
    for _, title, flags in (group for group in GROUPS if name in group[0].split()):
        group = parser.add_argument_group(title)
        for option in flags:  # one that is left out is not passed on, so defaults stand once
            group.add_argument(option.flag, default=argparse.SUPPRESS, **option.how)
    return name, vars(parser.parse_args(arguments if script else arguments[1:]))


def main(arguments: Sequence[str] | None = None, command: str | None = None) -> int:
    """Run `command`, or else the one that the first argument names. Returns the exit status."""
    try:
        return execute(*parse(sys.argv[1:] if arguments is None else arguments, command))
    except (UserError, OSError) as error:
        status, message = 2, f"error: {error}"
    except MemoryError as error:
        cure = "close other programs, or use a smaller --image-size or --width, or fewer --threads"
        status, message = 2, f"error: out of memory ({error}); {cure}"
    except KeyboardInterrupt:
        status, message = 130, "interrupted"
    finally:
        with suppress(AttributeError):
            try:
                sys.stderr.flush()
            except OSError:  # Python would try again as it leaves, and make the status 120
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    Screen().write(f"{message}\n")
    return status


def execute(command: str, flags: dict[str, Any]) -> int:
    if command not in ("train", "sample") and world().rank:
        return 0  # only those two divide their work
    if command in ("train", "sample") and world().size == 1 < slurm_tasks():
        problem = f"srun started {slurm_tasks()} copies that cannot reach each other"
        cure = "add --mpi=pmix (or --mpi=pmi2) to share one job, or use -n1"
        require(int(os.environ.get("SLURM_PROCID", 0)), f"{problem}; {cure}")  # the first speaks
        return 2
    if command == "export":  # it computes nothing, so the machine's flags change nothing
        flags = options.only(options.MODEL, flags)
    result = getattr(ddpm_np, command)(**flags)
    if command == "evaluate":
        print(json.dumps(result))
    return 1 if result is False else 0
