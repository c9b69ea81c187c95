"""The entry point of train.py, sample.py and ddpm-np."""

import json
import os
import sys
from collections.abc import Sequence
from contextlib import suppress

os.environ.setdefault("VECLIB_MAXIMUM_THREADS", "1")  # before macOS 15, only this limits Accelerate

import ddpm_np

from ..io.errors import UserError, require
from ..io.progress import Screen
from .flags import parse
from .launcher import slurm_tasks, world


def main(arguments: Sequence[str] | None = None, command: str | None = None) -> int:
    """Run `command`, or else the one that the first argument names. Returns the exit status."""
    try:
        return execute(**parse(sys.argv[1:] if arguments is None else arguments, command))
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


def execute(command: str, **options: object) -> int:
    if command not in ("train", "sample") and world().rank:
        return 0  # only those two divide their work
    if command in ("train", "sample") and world().size == 1 < slurm_tasks():
        require(
            int(os.environ.get("SLURM_PROCID", 0)),  # the first task speaks for all
            f"srun started {slurm_tasks()} copies that cannot reach each other; add --mpi=pmix "
            "(or --mpi=pmi2) to share one job, or use -n1",
        )
        return 2
    if command == "export":  # it computes nothing, so the machine's flags change nothing
        options = {name: options[name] for name in options.keys() & {"model", "out", "ema"}}
    result = getattr(ddpm_np, command)(**options)
    if command == "evaluate":
        print(json.dumps(result))
    return 1 if result is False else 0
