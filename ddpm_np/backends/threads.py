"""Running NumPy on several cores."""

import math
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from .guest import in_this_thread, working

BLOCK = 2**16  # values that stay in the cache while several passes go over them


@dataclass
class Team:
    """The threads of one `in_threads`. Cores that they leave idle help them, through `each`."""

    cores: int = 1
    started: int = 1
    finished: list[None] = field(default_factory=list)  # a mark for each that ran out of items
    errors: list[BaseException] = field(default_factory=list)

    def cores_each(self) -> int:
        return self.cores // max(1, self.started - len(self.finished))


class Here(threading.local):
    settings: Any = None
    team = Team()
    listener: Callable[[int], object] | None = None


here = Here()


def pulse(rows: int) -> None:
    """Long work calls this now and then, to show progress and to stop if it is no longer wanted."""
    if here.team.errors:
        raise CancelledError
    if here.listener:
        here.listener(rows)


@cache
def blocks(count: int, width: float = 1) -> list[slice]:
    """Cut `count` rows of `width` values into even pieces of about BLOCK values."""
    size = math.ceil(count / max(1, round(count * width / BLOCK)))
    return [slice(start, start + size) for start in range(0, count, size)]


@cache
def pool(pid: int) -> ThreadPoolExecutor:
    """It starts a thread only when none is idle. A forked child gets its own."""
    return ThreadPoolExecutor(4096, "ddpm_np", settle)


def settle() -> None:
    """For a thread of our own, whose settings need no undoing."""
    here.settings = in_this_thread()
    here.settings.__enter__()


def each(function: Callable[[Any], Any], items: Sequence[Any], cores: int = 0) -> list[Any]:
    """The results, made on `cores` threads or on this thread's share of the cores.

    The caller is one of the threads. Each takes the next item until none is left.
    """
    if not cores and min(cores := here.team.cores_each(), len(items)) == 1:
        return [function(item) for item in items]
    team, waiting, results = Team(cores, min(cores, len(items))), enumerate(items), {}

    def work() -> None:
        outer, here.team = here.team, team
        try:
            for index, item in waiting:
                results[index] = function(item)
            team.finished.append(None)
        except BaseException as error:
            team.errors.append(error)
        here.team = outer

    helpers = list[Any]()
    try:
        helpers.extend(pool(os.getpid()).submit(work) for _ in range(team.started - 1))
        work()
        wait(helpers)
    except BaseException as error:  # Ctrl-C, or no room for a thread
        team.errors.append(MemoryError(error) if isinstance(error, RuntimeError) else error)
        wait(helpers)
    if team.errors:
        raise team.errors[0]
    return [results[index] for index in range(len(items))]


in_threads = working()(each)  # for the outermost loop, which must make the settings
