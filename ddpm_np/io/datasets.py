"""Training data from any source, as uint8 images of one size."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..arrays import Array
from .cifar import CLASSES, find_cifar, read_cifar
from .download import PUBLISHED, cached
from .errors import UserError, require, require_choice, require_int
from .folders import DEFAULT_SIZE, KEPT_SIDE, list_files, read_pictures
from .idx import find_idx, read_idx
from .images import Size, fit, flatten, to_image
from .machine import require_memory
from .numpy_files import FEWER, as_pixels, chunks, read_arrays
from .outputs import PathLike
from .settings import MAX_SIDE

BUNDLED = Path(__file__).parent.parent / "data" / "fashion_mnist_4096.npz"
ImageSize = int | str | Sequence[int]  # 32, "32", "24x32" or (24, 32)


@dataclass
class Dataset:
    images: Array  # uint8 (N, H, W, C)
    labels: Array | None = None  # int64 (N,)
    class_names: list[str] | None = None


def load_data(
    data: Any = None,
    image_size: ImageSize | None = None,
    channels: int | None = None,
    split: str = "train",
) -> Dataset:
    """A path, a dataset's name, an array or a Dataset. By default, the bundled images.

    Without `image_size`, images of one size up to 64 px keep it and others become 32x32.
    Without `channels`, there is one if every image is grey, and otherwise three.
    `split`, "train" or "test", chooses between the two where a source has both.
    """
    size = None if image_size is None else parse_size(image_size)
    require(channels in (None, 1, 3), f"--channels must be 1 or 3, not {channels!r}")
    require_choice("split", split, ("train", "test"))
    data = BUNDLED if data is None else data
    is_path = isinstance(data, str | os.PathLike)
    try:
        if is_path:
            found = read_source(data, size, split)
        else:
            given = data if isinstance(data, Dataset) else Dataset(data)
            found = labelled(as_pixels(np.asarray(given.images)), given.labels, given.class_names)
    except UserError as error:
        raise UserError(
            f"cannot use {data if is_path else 'the array'} as data: {error}"
        ) from error
    return Dataset(conform(found.images, size, channels), found.labels, found.class_names)


def parse_size(size: ImageSize) -> Size:
    sides: Any = size
    if isinstance(size, str):
        require(
            re.fullmatch(r"\d+([xX]\d+)?", size), f"--image-size must be N or HxW, not {size!r}"
        )
        sides = [int(side) for side in size.lower().split("x")]
    sides = np.atleast_1d(sides).tolist()
    require(len(sides) in (1, 2), f"--image-size must be N or HxW, not {size!r}")
    for side in sides:
        require_int("--image-size", side, 1, MAX_SIDE)
    return sides[0], sides[-1]


def read_source(source: PathLike, size: Size | None, split: str) -> Dataset:
    if is_name(source):
        found = read_source(cached(str(source), split), size, split)
        return replace(found, class_names=PUBLISHED[str(source)].class_names)
    path = Path(source).expanduser()
    require(path.exists(), f"there is no such file or folder; the names are {', '.join(PUBLISHED)}")
    if path.is_file() and path.suffix.lower() in (".npy", ".npz"):
        array, labels, class_names = read_arrays(path, split)
        return labelled(as_pixels(array), labels, class_names)

    files = list_files(path) if path.is_dir() else [path]
    if idx := find_idx(files, split):
        images, labels = read_idx(idx)
        require(images.size, "it holds no images")
        return labelled(images, labels, None)
    if cifar := find_cifar(files):
        return labelled(*read_cifar(cifar, split), CLASSES)
    pictures, paths = read_pictures(files, size)
    mode = "L" if all(picture.mode == "L" for picture in pictures) else "RGB"
    places = [file.parts[len(path.parts) :] for file in paths]
    classes = [place[0] for place in places] if min(map(len, places)) > 1 else None
    return labelled(stack(pictures, mode), classes, None)


def is_name(source: Any) -> bool:
    """A user's own folder of that name comes first."""
    return isinstance(source, str) and source in PUBLISHED and not os.path.exists(source)


def labelled(images: Array, labels: Any, class_names: list[str] | None) -> Dataset:
    """Labels may be class numbers or names. Anything that is not one for each image is left out."""
    labels = np.asarray(labels)
    if labels.shape not in ((len(images),), (len(images), 1)) or labels.dtype.kind == "O":
        return Dataset(images)
    labels = labels.ravel()
    if not class_names and labels.dtype.kind in "iu" and labels.max() < 2**16:
        class_names = [str(number) for number in range(int(labels.max()) + 1)]
    if class_names and np.isin(labels, np.arange(len(class_names))).all():
        return Dataset(images, labels.astype(np.int64), class_names)
    names, numbers = np.unique(labels, return_inverse=True)
    return Dataset(images, numbers.astype(np.int64), [str(name) for name in names])


def conform(images: Array, size: Size | None, channels: int | None) -> Array:
    _, H, W, C = images.shape
    size = size or ((H, W) if max(H, W) <= KEPT_SIDE else DEFAULT_SIZE)
    if size != (H, W) or C == 4:
        require_memory(7 * len(images) * size[0] * size[1], "the resized images", FEWER)
        pictures = [fit(flatten(to_image(pixels)), size) for pixels in images]
        images = stack(pictures, "L" if C == 1 else "RGB")
    if channels is None:
        channels = 1 if all((chunk == chunk[..., :1]).all() for chunk in chunks(images)) else 3
    if channels != images.shape[3]:
        images = stack([to_image(pixels) for pixels in images], "L" if channels == 1 else "RGB")
    return images


def stack(pictures: list[Image.Image], mode: str) -> Array:
    images = np.empty((len(pictures), *pictures[0].size[::-1], len(mode)), np.uint8)
    for pixels, picture in zip(images, pictures, strict=True):
        pixels[...] = np.atleast_3d(np.asarray(picture.convert(mode)))
    return images
