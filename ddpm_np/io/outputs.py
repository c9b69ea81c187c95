"""Where results go. Nothing that is already there is overwritten or mixed into."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import BinaryIO

from .errors import UserError

DRY_RUN = {"data.png", "plan.txt"}  # what --dry-run leaves; the real run may follow it there
FALSE_START = {".lock", "checkpoint.npz.partial"}  # of a run killed before it saved anything
PathLike = str | os.PathLike[str]


def require_unused(out: PathLike | None, hint: str = "") -> None:
    if out is not None and (path := Path(out).expanduser()).exists():
        if not path.is_dir() or set(os.listdir(path)) - FALSE_START not in (set(), DRY_RUN):
            raise UserError(f"{out} already exists; give --out a new or empty folder{hint}")


def new_folder(out: PathLike | None, parent: str) -> Path:
    """`out`, or else a folder under `parent` that is named after the time."""
    require_unused(out)
    stamp = time.strftime("%Y-%m-%d_%H%M%S")
    for attempt in count(1):
        name = stamp if attempt == 1 else f"{stamp}_{attempt}"
        path = Path(parent, name) if out is None else Path(out).expanduser()
        try:
            path.mkdir(parents=True, exist_ok=out is not None)
            break
        except OSError as error:
            if out is not None or not path.exists():
                raise UserError(
                    f"cannot make {path} ({error.strerror}); use another --out"
                ) from error
    return path


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other processes out. The system lifts the lock when this one ends, however it ends."""
    with (folder / ".lock").open("a") as file:
        try:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError) as error:
            raise UserError(f"another process is training in {folder}; stop it first") from error
        yield


@contextmanager
def atomic_write(path: Path, shared: bool = False) -> Iterator[BinaryIO]:
    """`path` keeps its old content until the new one is whole and on the disk.

    `shared` is for a file that another process may be writing at the same time.
    """
    partial = path.with_name(f"{path.name}{f'.{os.getpid()}' * shared}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
