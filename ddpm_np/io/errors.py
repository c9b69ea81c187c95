"""The one exception that stands for a user's mistake, and the checks that raise it."""

from collections.abc import Collection
from numbers import Integral, Real
from typing import Any


class UserError(ValueError):
    """The message names the cause and the cure. The commands print it and exit with status 2."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_int(name: str, value: Any, low: int, high: int) -> None:
    fits = isinstance(value, Integral) and low <= int(value) <= high
    require(fits, f"{name} must be a whole number from {low} to {high}, not {value!r}")


def require_number(name: str, value: Any, low: float, high: float) -> None:
    fits = isinstance(value, Real) and low <= float(value) <= high
    require(fits, f"{name} must be a number from {low} to {high}, not {value!r}")


def require_fraction(name: str, value: Any) -> None:
    fits = isinstance(value, Real) and 0 <= float(value) < 1
    require(fits, f"{name} must be at least 0 and below 1, not {value!r}")


def require_choice(name: str, value: Any, choices: Collection[str]) -> None:
    require(value in list(choices), f"{name} must be one of {', '.join(choices)}, not {value!r}")
