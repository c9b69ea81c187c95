"""The single images that sampling may be given, as files or arrays: a picture, and its mask."""

from os.path import expanduser
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.format import open_memmap
from PIL import Image, ImageOps

from ..arrays import Array
from .datasets import is_path, load_data
from .errors import blame_file, require
from .images import Size, flatten, open_picture, to_image, upright
from .numpy_files import as_pixels
from .settings import MAX_SIDE

Shape = tuple[int, int, int]


def as_array(source: Any) -> Array:
    """(H, W, C), from an array or a Pillow image."""
    pixels = np.asarray(flatten(source) if isinstance(source, Image.Image) else source)
    pixels = pixels[0] if pixels.ndim == 4 and len(pixels) == 1 else np.atleast_3d(pixels)
    fits = pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4) and pixels.dtype.kind in "biuf"
    require(fits, f"an image must be H x W or H x W x C numbers, not {pixels.shape} {pixels.dtype}")
    return pixels


def opened(source: Any) -> Image.Image:
    """The picture at its own size, with its transparency."""
    if isinstance(source, Image.Image):
        return source
    if not is_path(source):
        return to_image(as_pixels(as_array(source)[None], notes=[])[0])
    path = Path(source).expanduser()
    with blame_file(f"cannot read {source} as an image"), open_picture(path) as image:
        upright(image, MAX_SIDE)
        return image.copy()


def read_image(source: Any, shape: Shape) -> Array:
    """uint8 of `shape`, fitted to it as training images are."""
    images = load_data(source if is_path(source) else as_array(source)[None], shape[:2], shape[2])
    one = len(images.images) == 1 or Path(source).suffix.lower() in Image.registered_extensions()
    require(one, f"{source} holds several images; give one image file")
    return images.images[0]


def read_small_image(source: Any, shape: Shape) -> Array:
    """At its own scale, but cut to the proportions of `shape` about its centre."""
    (H, W, C), (w, h) = shape, opened(source).size
    scale = min(h / H, w / W)
    problem = f"--upscale enlarges to the model's {H}x{W}, and this image is {h}x{w} already"
    require(scale < 1, f"{problem}; give a smaller one")
    rows, columns = max(1, round(scale * H)), max(1, round(scale * W))
    return read_image(source, (h, w, C))[(h - rows) // 2 :, (w - columns) // 2 :][:rows, :columns]


def read_noise(source: Any, shape: Shape) -> Array:
    with blame_file(f"cannot read --noise {source if is_path(source) else ''} as a .npy array"):
        noise = open_memmap(expanduser(source), "r") if is_path(source) else np.asarray(source)
    fits = noise.shape[1:] == shape and noise.dtype.kind == "f" and len(noise)
    wanted = f"--noise must be floats of N x {' x '.join(map(str, shape))}"
    require(fits, f"{wanted}, not {noise.dtype} of {noise.shape}")
    require(np.isfinite(noise).all(), "--noise holds NaN or infinite values")
    return noise


def marked(picture: Image.Image) -> Array:
    """What a mask means: its white, or else its strokes, or else what was erased from it."""
    grey, alpha = map(np.asarray, picture.convert("RGBA").convert("LA").split())
    opaque = alpha >= alpha.max() / 2
    if not opaque.all():
        paint = grey[opaque]
        strokes, one_colour = opaque.mean() <= 0.5, paint.min() > paint.max() / 2
        also_drawn = not strokes and paint.any() and np.isin(paint, (0, 255)).mean() > 0.9
        problem = "it is ambiguous whether the mask's transparent or painted part is to be filled"
        require(strokes == one_colour and not also_drawn, f"{problem}; paint it white on black")
        return opaque == strokes
    brightness = np.asarray(picture.convert("F"))
    white = brightness.max()
    require(white > 0, "the mask is all black; paint what is to be filled in white")
    between = (brightness > 0.2 * white) & (brightness < 0.8 * white)
    require(between.mean() < 0.5, "the mask is mostly grey; it must be white on black")
    return brightness > white / 2


def read_mask(source: Any, image: Any, size: Size) -> Array:
    """bool (H, W, 1): true for each pixel of the fitted `image` that the mask touches."""
    mask = Image.fromarray(marked(opened(source)).astype(np.float32))
    if mask.height * size[1] != mask.width * size[0]:  # drawn on the image, so cropped with it
        w, h = opened(image).size
        scale = max(mask.size) / max(h, w)
        mask = mask.resize((round(w * scale) or 1, round(h * scale) or 1), Image.Resampling.BOX)
    hole = np.asarray(ImageOps.fit(mask, size[::-1], Image.Resampling.BOX))[..., None] > 0
    require(hole.any(), "the mask's white lies outside the centre that the model sees; crop both")
    return hole
