"""Progress and messages, on stderr."""

import sys
from typing import Any

from tqdm import tqdm

_silent = False


def silence() -> None:
    """For every rank but the first, which would only repeat it."""
    global _silent
    _silent = True


class Lines:
    """In a log file a bar cannot be redrawn, so each update becomes a line."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)


def progress_bar(title: str, total: int, unit: str, **options: Any) -> Any:
    if not sys.stderr.isatty():
        layout = "{desc}: {n}/{total} {unit}s [{elapsed} gone, {remaining} left{postfix}]"
        options |= {"file": Lines(), "mininterval": 10, "miniters": 1, "bar_format": layout}
    return tqdm(desc=title, total=total, unit=unit, smoothing=0.05, disable=_silent, **options)


def say(message: str) -> None:
    if not _silent:
        tqdm.write(message, file=sys.stderr)
