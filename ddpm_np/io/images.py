"""From image files and arrays of any kind to uint8 pixels of one size."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ..arrays import Array
from .errors import UserError, require

Size = tuple[int, int]  # (H, W)
NOT_PICTURES = {"EPS", "PDF", "HDF5", "MPEG", "GRIB", "BUFR", "WMF"}  # EPS would run Ghostscript
DEEP_MODES = ("I", "F", "I;16", "I;16L", "I;16B", "I;16N")  # grey, with more than 8 bits


def open_image(path: Path, needed_side: int, formats: list[str]) -> Image.Image:
    """The picture upright and on white, in mode L, RGB, or F if it has more than 8 bits."""
    with upright(path, needed_side, formats) as file:
        return flatten(file)


@contextmanager
def upright(path: Path, needed_side: int, formats: list[str]) -> Iterator[Image.Image]:
    with Image.open(path, formats=formats) as file:
        file.draft(None, (2 * needed_side, 2 * needed_side))  # JPEG can decode at a smaller scale
        ImageOps.exif_transpose(file, in_place=True)
        yield file


def picture_formats() -> list[str]:
    Image.init()
    return [kind for kind in Image.ID if kind not in NOT_PICTURES]


def flatten(image: Image.Image, background: str = "white") -> Image.Image:
    if image.mode in DEEP_MODES:
        return Image.fromarray(np.asarray(image, np.float32))
    if image.has_transparency_data:
        behind = Image.new("RGBA", image.size, background)
        image = Image.alpha_composite(behind, image.convert("RGBA"))
    return image.convert("L" if image.mode in ("1", "L") else "RGB")


def fit(image: Image.Image, size: Size) -> Image.Image:
    """Resize until the picture just covers `size`, and keep its centre."""
    if image.size == size[::-1]:
        return image
    return ImageOps.fit(image, size[::-1], Image.Resampling.BICUBIC)


def value_range(low: float, high: float, whole_numbers: bool) -> tuple[float, float]:
    """The values that mean black and white, in a set whose extremes are `low` and `high`."""
    require(math.isfinite(low) and math.isfinite(high), "it holds NaN or infinite values")
    slack = 0 if whole_numbers else 0.01  # resizing overshoots a little
    if low >= -slack and high <= 1 + slack:
        return 0, 1
    if low >= -1 - slack and high <= 1 + slack:
        return -1, 1
    if low >= 0 and whole_numbers:
        return 0, 2 ** max(8, int(high).bit_length()) - 1
    if low >= -255 * slack and 16 <= high <= 255 * (1 + slack):
        return 0, 255
    raise UserError(
        f"its values run from {low:.4g} to {high:.4g}, so black and white are unclear; "
        "scale them to 0..1, -1..1 or 0..255"
    )


def to_uint8(values: Array, black: float, white: float) -> Array:
    scaled = (values.astype(np.float32) - black) * (255 / (white - black))
    return scaled.round().clip(0, 255).astype(np.uint8)


def to_image(pixels: Array) -> Image.Image:
    """From uint8 (H, W, C)."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
