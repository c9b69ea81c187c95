"""MNIST's IDX files, gzipped or not."""

import gzip
import math
import re
import struct
from pathlib import Path

import numpy as np

from ..arrays import Array
from .errors import require
from .machine import require_memory
from .numpy_files import FEWER, blame_file

IMAGES = re.compile(r"images[-.]idx3[-.]ubyte(\.gz)?$", re.IGNORECASE)
LABELS = re.compile(r"labels[-.]idx1[-.]ubyte(\.gz)?$", re.IGNORECASE)
SPLIT_WORDS = {"train": ("train",), "test": ("t10k", "test")}


def find_idx(files: list[Path], split: str) -> Path | None:
    """The images of `split`, or the only images. The same set may lie there in several forms."""
    found = [file for file in files if IMAGES.search(file.name)]
    wanted = [file for file in found if any(w in file.name.lower() for w in SPLIT_WORDS[split])]
    found = sorted(wanted or found, key=lambda file: len(file.parts))
    sets = sorted({IMAGES.sub("", file.name) for file in found})
    require(len(sets) < 2, f"it holds several IDX sets ({', '.join(sets)}); give one file")
    return found[0] if found else None


def read_idx(path: Path) -> tuple[Array, Array | None]:
    """The images, and the labels that lie beside them."""
    images, stem = read_tensor(path, dimensions=3), IMAGES.sub("", path.name)
    for file in sorted(path.parent.iterdir()):
        if LABELS.search(file.name) and LABELS.sub("", file.name) == stem and file.is_file():
            labels = read_tensor(file, dimensions=1)
            require(len(labels) == len(images), f"{len(images)} images have {len(labels)} labels")
            return images[..., None], labels
    return images[..., None], None


def read_tensor(path: Path, dimensions: int) -> Array:
    with blame_file(f"{path.name} is cut short or damaged; get it again"), path.open("rb") as raw:
        file = gzip.open(raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw  # browsers unpack .gz
        require(file.read(4) == bytes([0, 0, 8, dimensions]), f"{path.name} is not IDX, of bytes")
        shape = struct.unpack(f">{dimensions}I", file.read(4 * dimensions))
        require_memory(math.prod(shape), f"{path.name}, which says it is {shape},", FEWER)
        return np.frombuffer(file.read(math.prod(shape) + 1), np.uint8).reshape(shape)
