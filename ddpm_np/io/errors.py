"""The one exception that stands for a user's mistake, and the checks that raise it."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from functools import wraps
from inspect import Parameter, Signature, signature
from numbers import Integral, Real
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


class UserError(ValueError):
    """The message names the cause and the cure. The commands print it and exit with status 2."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


@contextmanager
def blame_file(problem: str) -> Iterator[None]:
    """A damaged file can raise nearly anything from zipfile, zlib, json or NumPy's parser."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{problem} ({type(error).__name__}: {reason})") from error


@contextmanager
def explaining(failure: str) -> Iterator[None]:
    """A mistake that is found inside becomes the reason for this."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{failure}: {error}") from error


def require_int(name: str, value: Any, low: int, high: int) -> None:
    fits = isinstance(value, Integral) and low <= int(value) <= high
    require(fits, f"{name} must be a whole number from {low} to {high}, not {value!r}")


def require_number(name: str, value: Any, low: float, high: float) -> None:
    fits = isinstance(value, Real) and low <= float(value) <= high
    require(fits, f"{name} must be a number from {low} to {high}, not {value!r}")


def require_fraction(name: str, value: Any) -> None:
    fits = isinstance(value, Real) and 0 <= float(value) < 1
    require(fits, f"{name} must be at least 0 and below 1, not {value!r}")


def require_positive(name: str, value: Any) -> None:
    require(isinstance(value, Real) and float(value) > 0, f"{name} must be above 0, not {value!r}")


def require_choice(name: str, value: Any, choices: Collection[str]) -> None:
    require(value in list(choices), f"{name} must be one of {', '.join(choices)}, not {value!r}")


def checked(checks: dict[str, Any]) -> Callable[[Function], Function]:
    """Gives a function these keywords, each with its check or None. A None is a default."""

    def decorate(function: Function) -> Function:
        known = {n: p for n, p in signature(function).parameters.items() if p.kind != p.VAR_KEYWORD}
        for name in checks:
            known.setdefault(name, Parameter(name, Parameter.KEYWORD_ONLY, default=None))

        @wraps(function)
        def call(*args: Any, **keywords: Any) -> Any:
            for name, value in [*zip(known, args, strict=False), *keywords.items()]:
                if name not in known:
                    hint = "".join(f"; try {near}" for near in get_close_matches(name, known, 1))
                    raise UserError(f"there is no keyword {name}{hint}")
                if value is not None and checks.get(name):
                    checks[name](value)
            return function(*args, **{k: v for k, v in keywords.items() if v is not None})

        vars(call)["__signature__"] = Signature(list(known.values()))  # for help() and notebooks
        return cast(Function, call)

    return decorate
