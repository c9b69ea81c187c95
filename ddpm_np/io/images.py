"""From image files and arrays of any kind to uint8 pixels of one size."""

import math
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, ImageSequence

from ..arrays import Array
from .errors import require
from .folders import Notes, note_left_out
from .machine import available_cores, require_memory
from .progress import progress_bar, say

Size = tuple[int, int]  # (H, W)
NOT_PICTURES = {"EPS", "PDF", "HDF5", "MPEG", "GRIB", "BUFR", "WMF"}  # EPS would run Ghostscript
DEEP_MODES = ("I", "F", "I;16", "I;16L", "I;16B", "I;16N")  # grey, with more than 8 bits
KEPT_SIDE = 64  # with no size given, images of one size up to this keep it
DEFAULT_SIZE = (32, 32)
CHUNK_VALUES = 2**22  # converted at a time, so that the whole set is never copied as floats
CHUNK = 32  # files that a thread reads at a time


@dataclass
class Picture:
    path: Path
    image: Image.Image
    full_size: Size
    extremes: Any  # of a deep image: low, high, and whether all are whole numbers
    notes: Notes


def read_pictures(paths: list[Path], size: Size | None, notes: Notes) -> tuple[Array, list[Path]]:
    """The readable pictures at one size, and the file of each."""
    # Pillow keeps four bytes a pixel, and the array made from it three.
    require_memory(7 * len(paths) * math.prod(size or DEFAULT_SIZE), "its images")
    pictures: list[Picture] = []
    failures: dict[Path, str] = {}

    def read(path: Path) -> list[Picture]:
        try:
            return list(read_frames(path, size, alone=len(paths) == 1))
        except Exception as error:  # each of Pillow's decoders fails in its own way
            failures[path] = f"{path}: {error}"
            return []

    groups = [paths[start : start + CHUNK] for start in range(0, len(paths), CHUNK)]
    with ThreadPoolExecutor(available_cores()) as pool:
        with progress_bar("reading", len(paths), "file", delay=1) as bar:
            for group in pool.map(lambda group: [read(path) for path in group], groups):
                pictures += [picture for frames in group for picture in frames]
                bar.update(len(group))
    if failed := sorted(failures.values()):
        require(pictures, f"no image could be read, of {len(paths)} tried. First: {failed[0]}")
        say("\n  ".join([f"Skipped {len(failed)} of {len(paths)} files:", *failed]))
    note_left_out(sorted(failures), "as unreadable", notes)
    if len({picture.image.size for picture in pictures}) > 1:
        for picture in pictures:
            picture.image = fit(picture.image, DEFAULT_SIZE)
    notes += [f"{n:,} {note}" for note, n in Counter(n for p in pictures for n in p.notes).items()]
    note_fit({p.full_size for p in pictures}, pictures[0].image.size[::-1], notes)
    for whole in (True, False):  # one scale for all sensor counts, and one for all fractions
        if deep := [p for p in pictures if p.extremes and p.extremes[2] == whole]:
            lows, highs, _ = zip(*(picture.extremes for picture in deep), strict=True)
            black, white = value_range(min(lows), max(highs), whole, notes)
            for picture in deep:
                picture.image = Image.fromarray(to_uint8(np.asarray(picture.image), black, white))
    mode = "L" if all(picture.image.mode == "L" for picture in pictures) else "RGB"
    return stack([p.image for p in pictures], mode), [p.path for p in pictures]


def read_frames(path: Path, size: Size | None, alone: bool) -> Iterator[Picture]:
    """Among other files, an animation gives one frame: its near copies would swamp them."""
    with open_picture(path) as file:
        several = getattr(file, "is_animated", False)
        layers = file.format in ("MPO", "PSD")  # their first frame is the whole picture
        every = several and not layers and (alone or file.format == "TIFF")
        for frame in ImageSequence.Iterator(file) if every else [file]:
            if frame.tell() and getattr(frame, "tag_v2", {}).get(254, 0) & 1:  # a TIFF's thumbnail
                continue
            full_size = upright(frame, max(KEPT_SIDE, *(size or DEFAULT_SIZE)))
            notes = ["with transparency shown white"] if frame.has_transparency_data else []
            if several:
                notes.insert(0, "from multi-frame files" if every else "cut to the first frame")
            image, extremes = flatten(frame), None
            if image.mode == "F":
                values = np.asarray(image)
                extremes = values.min(), values.max(), (values == values.round()).all()
                value_range(*extremes, notes=[])  # skips a file with no clear black and white
            if (image.size[::-1] != size) if size else max(image.size) > KEPT_SIDE:
                image = fit(image, size or DEFAULT_SIZE)
            yield Picture(path, image, full_size, extremes, notes)


def conform(images: Array, size: Size | None, channels: int | None, notes: Notes) -> Array:
    _, H, W, C = images.shape
    size = size or ((H, W) if max(H, W) <= KEPT_SIDE else DEFAULT_SIZE)
    if size != (H, W) or C == 4:
        require_memory(7 * len(images) * size[0] * size[1], "the resized images")
        pictures = [fit(flatten(to_image(pixels)), size) for pixels in images]
        images = stack(pictures, pictures[0].mode)
        note_fit({(H, W)}, size, notes)
    grey = channels != 3 and all((chunk == chunk[..., :1]).all() for chunk in chunks(images))
    channels = channels or (1 if grey else 3)
    if channels != images.shape[3]:
        images = stack([to_image(pixels) for pixels in images], "L" if channels == 1 else "RGB")
    if channels == 1 and not grey:
        notes.append("made grey")
    return images


def stack(pictures: list[Image.Image], mode: str) -> Array:
    pixels = (np.atleast_3d(np.asarray(p if p.mode == mode else p.convert(mode))) for p in pictures)
    return np.fromiter(pixels, (np.uint8, (*pictures[0].size[::-1], len(mode))), len(pictures))


def chunks(images: Array) -> list[Array]:
    size = max(1, CHUNK_VALUES // images[0].size)
    return [images[start : start + size] for start in range(0, len(images), size)]


def open_picture(path: Path) -> Image.Image:
    Image.init()
    return Image.open(path, formats=[kind for kind in Image.ID if kind not in NOT_PICTURES])


def upright(file: Image.Image, needed_side: int) -> Size:
    """Decode it, turn it as its EXIF says, and return its full size."""
    width, height = file.size
    file.draft(None, (2 * needed_side, 2 * needed_side))  # JPEG can decode at a smaller scale
    before = file.size
    file.load()
    with suppress(Exception):  # Pillow turns it first, and may then fail to rewrite an odd tag
        ImageOps.exif_transpose(file, in_place=True)
    return (height, width) if file.size == before else (width, height)


def flatten(image: Image.Image) -> Image.Image:
    """In mode L or RGB, or F if it has more than 8 bits."""
    if image.mode in DEEP_MODES:
        return Image.fromarray(np.asarray(image, np.float32))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("L" if image.mode in ("1", "L") else "RGB")


def fit(image: Image.Image, size: Size) -> Image.Image:
    """Resize until the picture just covers `size`, and keep its centre."""
    return ImageOps.fit(image, size[::-1], Image.Resampling.BICUBIC)


def note_fit(sizes: set[Size], size: Size, notes: Notes) -> None:
    (H, W), (h, w) = size, min(sizes)
    if sizes != {size}:
        was = f"{h}x{w}" if len(sizes) == 1 else f"{len(sizes):,} sizes"
        lost = 1 - min(min(h * W, w * H) / max(h * W, w * H) for h, w in sizes)
        cropping = f", cropping up to {lost:.0%}" if lost else ""
        notes.append(f"resized from {was} to {H}x{W}{cropping}")


def value_range(low: float, high: float, whole: bool, notes: Notes) -> tuple[int, int]:
    """The values that mean black and white, in a set whose extremes are `low` and `high`."""
    require(math.isfinite(low) and math.isfinite(high), "it holds NaN or infinite values")
    slack = 0 if whole else 0.01  # resizing overshoots a little
    values = f"its values run from {low:.5g} to {high:.5g}"
    if low >= -1 - slack and high <= 1 + slack:
        black, white = (0 if low >= -slack else -1), 1
    else:
        clear = low >= -255 * slack and (whole or 16 <= high <= 255 * (1 + slack))
        cure = "scale them to 0..1, -1..1 or 0..255"
        require(clear, f"{values}, so black and white are unclear; {cure}")
        black, white = 0, 2 ** max(8, int(high).bit_length()) - 1 if whole else 255
    notes.append(f"{values}, read as {black}..{white}")
    return black, white


def to_uint8(values: Array, black: float, white: float) -> Array:
    scaled = (values.astype(np.float32) - black) * (255 / (white - black))
    return scaled.round().clip(0, 255).astype(np.uint8)


def to_image(pixels: Array) -> Image.Image:
    """From uint8 (H, W, C)."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
