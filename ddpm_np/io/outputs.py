"""Where results go. Nothing that is already there is overwritten or mixed into."""

import os
import re
import shlex
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..arrays import Array
from .errors import UserError, require

DRY_RUN = {"data.png", "plan.txt"}  # what --dry-run leaves; the real run may follow it there
FALSE_START = {".lock", "checkpoint.npz.partial"}  # of a run killed before it saved anything
PathLike = str | os.PathLike[str]


def require_unused(out: PathLike | None, hint: str = "") -> None:
    if out is not None and (path := Path(out).expanduser()).exists():
        unused = path.is_dir() and set(os.listdir(path)) - FALSE_START in (set(), DRY_RUN)
        require(unused, f"{out} already exists; give --out a new or empty folder{hint}")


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
            taken = out is None and path.exists()  # by another command in the same second
            require(taken, f"cannot make {path} ({error.strerror}); use another --out")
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
        except OSError:  # Lustre and some NFS have no locks
            pass
        yield


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """`path` keeps its old content until the new one is whole and on the disk."""
    partial = path.with_name(f"{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)  # someone may have moved it
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def command_line(command: str, *arguments: object) -> str:
    """One of our commands, ready to be pasted where this one was typed."""
    found, script = shutil.which("python"), Path(__file__).parents[2] / f"{command}.py"
    same = found and os.path.dirname(found) == os.path.dirname(sys.executable)
    words = ["python" if same else sys.executable, "-m", "ddpm_np", command]
    if (script.parent / "pyproject.toml").exists():  # a checkout
        words[1:] = [script.name if script.parent == Path.cwd() else str(script)]
    words += map(str, arguments)
    if sys.platform == "win32":
        return " ".join(w if re.fullmatch(r"[\w.:/\\-]+", w) else f'"{w}"' for w in words)
    return shlex.join(words)


class Table:
    """A CSV file that grows. Rows that cannot be written now, as in Excel's lock, go out later."""

    def __init__(self, path: Path, columns: str, last_step: int) -> None:
        lines = path.read_text(errors="replace").splitlines(True) if path.exists() else []
        whole = [(re.match(r"\d+", line), line) for line in lines if line.endswith("\n")]
        self.rows = [line for step, line in whole if step and int(step[0]) <= last_step]
        self.path, self.columns, self.written = path, columns, 0

    def write(self, sync: bool = False) -> None:
        written = self.written if self.path.exists() else 0
        self.written = 0  # after a failure, the next try starts the file anew
        if not written:
            with atomic_write(self.path) as file:
                file.write("".join([f"{self.columns}\n", *self.rows]).encode())
        else:
            with self.path.open("ab") as file:
                file.write("".join(self.rows[written:]).encode())
                if sync:
                    file.flush()
                    os.fsync(file.fileno())
        self.written = len(self.rows)

    def values(self) -> Array:
        """(columns, rows), without any rows that a spreadsheet has saved in its own way."""
        rows = [row for row in self.rows if row.count(",") == self.columns.count(",")]
        cells = [[float(cell.strip() or "nan") for cell in row.split(",")] for row in rows]
        return np.reshape(cells, (-1, 1 + self.columns.count(","))).T
