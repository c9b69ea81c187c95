"""The single images that sampling may be given, as files or arrays: a picture, and its mask."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from ..arrays import Array
from .datasets import load_data
from .errors import require
from .images import Size, flatten, picture_formats, to_image, upright
from .numpy_files import as_pixels, blame_file
from .settings import MAX_SIDE

Shape = tuple[int, int, int]


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def as_array(source: Any) -> Array:
    """(H, W, C), from an array or a Pillow image."""
    pixels = np.asarray(flatten(source) if isinstance(source, Image.Image) else source)
    pixels = pixels[0] if pixels.ndim == 4 and len(pixels) == 1 else np.atleast_3d(pixels)
    fits = pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4) and pixels.dtype.kind in "biuf"
    require(fits, f"an image must be H x W or H x W x C numbers, not {pixels.shape} {pixels.dtype}")
    return pixels


@contextmanager
def opened(source: Any) -> Iterator[Image.Image]:
    """The picture at its own size, with its transparency."""
    if isinstance(source, Image.Image):
        yield source
    elif is_path(source):
        with blame_file(f"cannot read {source} as an image"):
            with upright(Path(source).expanduser(), MAX_SIDE, picture_formats()) as image:
                yield image
    else:
        yield to_image(as_pixels(as_array(source)[None])[0])


def read_image(source: Any, shape: Shape) -> Array:
    """uint8 of `shape`, fitted to it as training images are."""
    images = load_data(source if is_path(source) else as_array(source)[None], shape[:2], shape[2])
    require(len(images.images) == 1, f"{source} holds several images; give one image file")
    return images.images[0]


def read_small_image(source: Any, shape: Shape) -> Array:
    """At its own scale, but cut to the proportions of `shape` about its centre."""
    (H, W, C), (h, w) = shape, size_of(source)
    scale = min(h / H, w / W)
    require(
        scale < 1,
        f"--upscale enlarges to the model's {H}x{W}, and this image is {h}x{w} already; "
        "give a smaller one",
    )
    rows, columns = max(1, round(scale * H)), max(1, round(scale * W))
    return read_image(source, (h, w, C))[(h - rows) // 2 :, (w - columns) // 2 :][:rows, :columns]


def size_of(source: Any) -> Size:
    with opened(source) as image:
        return image.height, image.width


def read_mask(source: Any, image: Any, size: Size) -> Array:
    """bool (H, W, 1): true for each pixel of the fitted `image` that any white touches."""
    with opened(source) as picture:
        brightness = np.asarray(flatten(picture, "black").convert("F"))
        if not brightness.any():  # with no strokes on it, what is transparent is the hole
            brightness = np.asarray(flatten(picture).convert("F"))
    white = brightness.max()
    require(white > 0, "the mask is all black; paint what is to be filled in white")
    between = (brightness > 0.2 * white) & (brightness < 0.8 * white)
    require(between.mean() < 0.5, "the mask is mostly grey; it must be white on black")

    mask = Image.fromarray((brightness > white / 2).astype(np.float32))
    if mask.height * size[1] != mask.width * size[0]:  # drawn on the image, so cropped with it
        h, w = size_of(image)
        scale = max(mask.size) / max(h, w)
        mask = mask.resize((round(w * scale) or 1, round(h * scale) or 1), Image.Resampling.BOX)
    hole = np.asarray(ImageOps.fit(mask, size[::-1], Image.Resampling.BOX))[..., None] > 0
    require(hole.any(), "the mask's white lies outside the centre that the model sees; crop both")
    return hole
