"""The entry point of train.py, sample.py and ddpm-np."""

import argparse
import json
import sys
from collections.abc import Sequence

from ..io.errors import UserError
from ..jobs.check import check
from ..jobs.evaluate import evaluate
from ..jobs.load import export
from ..jobs.sample import sample
from ..jobs.train import train
from ..ranks import world
from ..version import __version__
from .flags import COMMANDS, Parser, command_parser


def main(arguments: Sequence[str] | None = None, command: str | None = None) -> int:
    """Run `command`, or else the one that the first argument names. Returns the exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        prog = f"{command}.py"
        if command is None:
            command = choose_command(arguments[:1])
            prog, arguments = f"ddpm-np {command}", arguments[1:]
        options = vars(command_parser(command, prog).parse_args(arguments))
        if command not in ("train", "sample") and world().rank:
            return 0  # only those two divide their work
        if command == "check":
            return 0 if check(**options) else 1
        if command == "evaluate":
            print(json.dumps(evaluate(**options)))
        elif command == "export":  # it computes nothing, so the machine's flags change nothing
            export(**{name: options[name] for name in options.keys() & {"model", "out", "ema"}})
        else:
            (train if command == "train" else sample)(**options)
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except MemoryError as error:
        print(f"error: out of memory ({error}); use smaller images or batches", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    return 0


def choose_command(arguments: Sequence[str]) -> str:
    listing = "\n".join(f"  {name:10}{text}" for name, (text, _) in COMMANDS.items())
    parser = Parser(
        prog="ddpm-np",
        description=f"Denoising diffusion from scratch.\n\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, help="each has a --help of its own")
    parser.add_argument("--version", action="version", version=__version__)
    return str(parser.parse_args(arguments).command)
