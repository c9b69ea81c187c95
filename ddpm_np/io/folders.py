"""Reading a folder of image files. Its sub-folders are the classes."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from .errors import UserError, require
from .images import NOT_PICTURES, Size, fit, open_image, picture_formats, to_uint8, value_range
from .machine import available_cores, require_memory
from .numpy_files import FEWER
from .progress import progress_bar, say

KEPT_SIDE = 64  # with no size given, images of one size up to this keep it
DEFAULT_SIZE = (32, 32)
UNSUPPORTED = {".heic", ".heif", ".cr2", ".cr3", ".nef", ".arw", ".dng", ".jxl", ".svg"}
CHUNK = 32  # files that a thread reads at a time


class Picture(NamedTuple):
    path: Path
    image: Image.Image
    resized: bool
    extremes: tuple[float, float, bool] | None  # of a deep image: low, high, all whole numbers


def list_files(folder: Path) -> list[Path]:
    """All files below `folder` in path order, less the clutter that systems leave."""
    seen, found = set(), []
    for parent, children, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:  # a link that leads in a circle
            children.clear()
            continue
        seen.add(real)
        children[:] = sorted(name for name in children if name[0] != "." and name != "__MACOSX")
        place = Path(parent)
        found += [place / name for name in files if name[0] != "."]
    return sorted(found, key=lambda path: path.parts)


def read_pictures(files: list[Path], size: Size | None) -> tuple[list[Image.Image], list[Path]]:
    """The readable pictures in path order, in mode L or RGB and of one size, and their paths."""
    kinds = Image.registered_extensions()
    suffixes = {suffix for suffix, kind in kinds.items() if kind not in NOT_PICTURES}
    formats = picture_formats()
    suffixes |= UNSUPPORTED
    paths = [file for file in files if file.suffix.lower() in suffixes]
    arrays = [file.name for file in files if file.suffix.lower() in (".npy", ".npz")]
    hint = f"; to use {arrays[0]}, give that file itself" if arrays else ""
    require(paths, f"it holds no image files, IDX files or CIFAR-10{hint}")
    # Pillow keeps four bytes a pixel, and the array made from it three.
    require_memory(7 * len(paths) * math.prod(size or DEFAULT_SIZE), "its images", FEWER)

    def read(path: Path) -> Picture | str:
        try:
            return read_picture(path, size, formats)
        except Exception as error:  # each of Pillow's decoders fails in its own way
            unsupported = path.suffix.lower() in UNSUPPORTED
            return f"{path}: {'unsupported format; convert it to JPEG' if unsupported else error}"

    results: list[Picture | str] = []
    chunks = [paths[start : start + CHUNK] for start in range(0, len(paths), CHUNK)]
    with ThreadPoolExecutor(available_cores()) as pool:
        with progress_bar("reading", len(paths), "image", delay=1) as bar:
            for chunk in pool.map(lambda chunk: [read(path) for path in chunk], chunks):
                results += chunk
                bar.update(len(chunk))
    pictures = [result for result in results if isinstance(result, Picture)]
    failures = [result for result in results if isinstance(result, str)]
    if not pictures:
        raise UserError(f"no image could be read, of {len(paths)} tried. First: {failures[0]}")
    if failures:
        say("\n  ".join([f"Skipped {len(failures)} of {len(paths)} files:", *failures]))

    if any(p.resized for p in pictures) or len({p.image.size for p in pictures}) > 1:
        pictures = [p._replace(image=fit(p.image, size or DEFAULT_SIZE)) for p in pictures]
    return with_eight_bits(pictures), [picture.path for picture in pictures]


def read_picture(path: Path, size: Size | None, formats: list[str]) -> Picture:
    image = open_image(path, max(KEPT_SIDE, *(size or DEFAULT_SIZE)), formats)
    extremes = None
    if image.mode == "F":
        values = np.asarray(image)
        extremes = values.min(), values.max(), (values == values.round()).all()
        value_range(*extremes)  # a file with no clear black and white is skipped, and named
    if size is None and max(image.size) <= KEPT_SIDE:
        return Picture(path, image, False, extremes)
    return Picture(path, fit(image, size or DEFAULT_SIZE), True, extremes)


def with_eight_bits(pictures: list[Picture]) -> list[Image.Image]:
    """Deep images get one scale between them, so that a dark one stays darker than the rest."""
    images = [picture.image for picture in pictures]
    for whole in (True, False):  # counts from a sensor, and fractions
        deep = {
            i: p.extremes for i, p in enumerate(pictures) if p.extremes and p.extremes[2] == whole
        }
        if deep:
            lows, highs, _ = zip(*deep.values(), strict=True)
            black, white = value_range(min(lows), max(highs), whole)
            for i in deep:
                images[i] = Image.fromarray(to_uint8(np.asarray(images[i]), black, white))
    return images
