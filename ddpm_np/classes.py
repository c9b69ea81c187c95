"""From a dataset's classes, and from the class that a user asks for, to the network's labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .arrays import Array
from .io.errors import UserError, require


def classes_of(labels: Array, names: Sequence[str] | None) -> tuple[Array, tuple[str, ...]]:
    """Only the classes that have images: the model could not draw the others."""
    used, labels = np.unique([] if labels is None else labels, return_inverse=True)
    require(
        len(used) > 1,
        "a conditional model needs data of two classes or more: put every image in a sub-folder "
        "named after its class, or add an array `labels` to the .npz",
    )
    assert names
    return labels, tuple(str(names[label]) for label in used)


def label_of(wanted: Any, names: Sequence[str], labels: int) -> int:
    """A name comes before an index, since names may be numbers. None is "any class"."""
    require(names, "this model has no classes; train one with --conditional")
    if wanted is None:
        require(
            labels > len(names),
            'this model has no label for "any class", so it needs a class and cannot be guided or '
            "evaluated; if its last label is one, name the others in config.json's _label_names",
        )
        return len(names)
    text = str(wanted)
    if text in names:
        return names.index(text)
    alike = [label for label, name in enumerate(names) if name.casefold() == text.casefold()]
    if len(alike) == 1:
        return alike[0]
    if text.isdecimal() and int(text) < len(names):
        return int(text)
    raise UserError(f"there is no class {text!r}; the classes are {listing(names)}")


def listing(names: Sequence[str]) -> str:
    shown = [name if name.isdecimal() else f"{i} {name}" for i, name in enumerate(names[:30])]
    return ", ".join(shown) + f" and {len(names) - 30} more" * (len(names) > 30)
