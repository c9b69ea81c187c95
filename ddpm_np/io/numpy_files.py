"""Reading images from .npy and .npz files, in the layouts and value ranges that people use."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from ..arrays import Array
from .errors import UserError, require
from .images import to_uint8, value_range
from .machine import require_memory

IMAGE_KEYS = ("x_{}", "{}_images", "{}_x", "images", "imgs", "arr_0", "x", "data")
LABEL_KEYS = ("y_{}", "{}_labels", "{}_y", "labels", "targets", "arr_1", "y")
CHUNK_VALUES = 2**22  # converted at a time, so that the whole set is never copied as floats
FEWER = "use fewer or smaller images, or a uint8 .npy, which is read from the disk as needed"


@contextmanager
def blame_file(problem: str) -> Iterator[None]:
    """A damaged file can raise nearly anything from zipfile, zlib, json or NumPy's parser."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{problem} ({type(error).__name__}: {error})") from error


def read_member(archive: Any, name: str) -> Array:
    """One array of an open .npz, unless its header claims more than the memory holds."""
    with archive.zip.open(f"{name}.npy") as file:
        first_version = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (
            npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
        )(file)
        require_memory(math.prod(shape) * dtype.itemsize, f"{name}, of shape {shape},", FEWER)
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)


def read_arrays(path: Path, split: str) -> tuple[Array, Array | None, list[str] | None]:
    """Images as they are stored, and the labels and class names if the file has them."""
    with blame_file("it is not a whole NumPy file of plain numbers; save it again"):
        if path.suffix.lower() == ".npy":
            return npy.open_memmap(path, mode="r"), None, None
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            keys = {key.lower(): key for key in archive.files}

            def first(*names: str) -> Array | None:
                found = [keys[name] for name in names if name in keys]
                return read_member(archive, found[0]) if found else None

            if not any(key.format(split) in keys for key in IMAGE_KEYS[:3]):
                split = "train"
            images = first(*(keys if len(keys) == 1 else (key.format(split) for key in IMAGE_KEYS)))
            require(images is not None, f"it holds {archive.files}; name the images 'images'")
            labels, names = first(*(key.format(split) for key in LABEL_KEYS)), first("class_names")
            return images, labels, None if names is None else [str(name) for name in names]


def chunks(images: Array) -> list[Array]:
    size = max(1, CHUNK_VALUES // images[0].size)
    return [images[start : start + size] for start in range(0, len(images), size)]


def as_pixels(array: Array) -> Array:
    """uint8 (N, H, W, C) with 1, 3 or 4 channels."""
    shape, channel_counts = array.shape, (1, 3, 4)
    require(array.dtype.kind in "buif", f"it holds {array.dtype}, not numbers")
    require(
        array.ndim in (3, 4) and array.size,
        f"its shape is {shape}; images are N x H x W, N x H x W x C or N x C x H x W",
    )
    if array.ndim == 3:
        require(shape[2] != 3, f"{shape} looks like one colour image; add an axis in front")
        array = array[..., None]
    else:
        first, last = shape[1] in channel_counts, shape[3] in channel_counts
        require(first or last, f"its shape {shape} has no axis of 1, 3 or 4 channels")
        if first and (not last or shape[3] == 4 != shape[1]):
            array = array.transpose(0, 2, 3, 1)

    if array.dtype == np.uint8 and any(chunk.max() > 1 for chunk in chunks(array)):
        return array
    require_memory(array.size, "converting it to uint8", FEWER)
    whole = array.dtype.kind != "f" or all((part == part.round()).all() for part in chunks(array))
    black, white = value_range(float(array.min()), float(array.max()), whole)
    pixels = np.empty(array.shape, np.uint8)
    for out, chunk in zip(chunks(pixels), chunks(array), strict=True):
        out[...] = to_uint8(chunk, black, white)
    return pixels
