"""Progress and messages, on stderr. If that is closed or full, the work goes on without them."""

import sys
from contextlib import suppress
from typing import Any

from tqdm import tqdm

UNWRITABLE = OSError, ValueError, AttributeError  # full or broken; closed; never opened
_silent = False


def silence() -> None:
    """For every rank but the first, which would only repeat it."""
    global _silent
    _silent = True


class Screen:
    """stderr. In a log file a bar cannot be redrawn, so there each update becomes a line."""

    def __init__(self) -> None:
        self.live = False
        with suppress(*UNWRITABLE):
            self.live = sys.stderr.isatty() or "ipykernel" in type(sys.stderr).__module__

    def write(self, text: str) -> None:
        if not self.live:
            text = f"{text.strip()}\n" if text.strip() else ""
        with suppress(*UNWRITABLE):
            sys.stderr.write(text)
            sys.stderr.flush()

    def __getattr__(self, name: str) -> Any:
        return (lambda: None) if name == "flush" else getattr(sys.stderr, name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Screen)  # so that tqdm clears its bars for a message


def progress_bar(title: str, total: int, unit: str, **options: Any) -> Any:
    options |= {"file": Screen(), "dynamic_ncols": True, "smoothing": 0.05, "disable": _silent}
    if not options["file"].live:
        layout = "{desc}: {n:.0f}/{total} {unit}s [{elapsed} gone, {remaining} left{postfix}]"
        options |= {"mininterval": 10, "miniters": 1, "bar_format": layout}
    return tqdm(desc=title, total=total, unit=unit, **options)


def say(message: str) -> None:
    if not _silent:
        tqdm.write(message, file=Screen())
