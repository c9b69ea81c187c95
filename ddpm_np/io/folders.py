"""Which files and arrays are the data: a folder's contents, its splits and its classes."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .errors import require

Notes = list[str]  # for the summary: what was read, left out and done to it
Place = tuple[str, tuple[str, ...]]  # a file's split, and the other folders that it lies in
CLUTTER = re.compile(r"\.|__MACOSX$|Thumbs\.db$|desktop\.ini$")
OUTPUT_NAME = re.compile(r"(runs|samples)[/\\]\d{4}-\d\d-\d\d_\d{6}(_\d+)?$")
OUTPUT_FILES = [{"checkpoint.npz"}, {"data.png", "plan.txt"}, {"samples.npz"}]
OUTPUT_FILES += [{"grid.png", "images"}, {"result.json", "rate_distortion.png"}]
WORD = re.compile(
    r"""(?ix) (?<![a-z])
    (?: (?P<train> train|training|data_batch) | (?P<test> test|testing|t10k)
      | (?P<validation> val|valid|validation|dev|eval) )
    (?: [-_ ]? (?: set|data|images|\d+) )?
    (?-i: (?![a-z]|[A-Z]{2}) )  # trainA is a split, and trainers and TRAINERS are not"""
)
PREFERENCE = {  # "" is whatever lies in no split
    "train": ("train", "", "validation", "test"),
    "test": ("test", "validation", "", "train"),
    "held out": ("validation", "test"),
}


def parse(name: str) -> tuple[str, str]:
    """The split and the rest of the name: ("train", "x") for x_train, and ("", "cat") for cat."""
    match = WORD.search(name)
    return (str(match.lastgroup), name.replace(match[0], "").strip("-_ ")) if match else ("", name)


def choose(splits: dict[Any, str], wanted: str, notes: Notes) -> list[Any]:
    """The things in the split that best serves for `wanted`."""
    present = [split for split in PREFERENCE["train"] if split in splits.values()]
    allowed = present[1:] if wanted == "held out" else present  # the first is trained on
    best = [split for split in PREFERENCE[wanted] if split in allowed]
    require(best, f"it has no {wanted} images")
    if others := " or ".join(split for split in present if split not in ("", best[0])):
        notes.append(f"the {best[0] or 'main'} split, not {others}")
    return [thing for thing, split in splits.items() if split == best[0]]


def list_files(root: Path, notes: Notes) -> dict[Path, Place]:
    """All files below `root` in path order, less clutter and what ddpm_np wrote itself."""
    places: dict[Path, Place] = {root: ("", ())}
    seen, found, outputs = set(), [], 0
    for parent, children, files in os.walk(root, followlinks=True):
        folder, real, names = Path(parent), os.path.realpath(parent), {*children, *files}
        ours = OUTPUT_NAME.search(real) or any(names >= marks for marks in OUTPUT_FILES)
        if real in seen or (ours and folder != root):  # a link may lead in a circle
            outputs += real not in seen
            children.clear()
            continue
        seen.add(real)
        children[:] = sorted(name for name in children if not CLUTTER.match(name))
        # A split needs another one beside it: among `bus` and `car`, `train` is a class.
        paired = Counter(rest.lower() for split, rest in set(map(parse, children)) if split)
        only_splits = len({parse(name)[0] for name in children} - {""}) == len(children) > 1
        outer, above = places[folder]
        for name in children:
            is_split = only_splits or paired[parse(name)[1].lower()] > 1
            split, rest = parse(name) if is_split else ("", name)
            places[folder / name] = outer or split, (*above, rest) if rest else above
        found += [(folder / name, (outer, above)) for name in files if not CLUTTER.match(name)]
    notes += [f"left out as ddpm_np's own output: {outputs:,} folder(s)"] if outputs else []
    return dict(sorted(found, key=lambda pair: pair[0].parts))


def note_left_out(paths: Iterable[Path], why: str, notes: Notes) -> None:
    if counts := Counter(path.suffix.lower() or "with no suffix" for path in paths).most_common():
        notes.append(f"left out {why}: " + ", ".join(f"{n:,} {suffix}" for suffix, n in counts))
