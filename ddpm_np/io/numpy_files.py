"""Files that hold a whole array of images: .npy, .npz, MNIST's IDX and CIFAR-10's batches."""

import gzip
import io
import math
import pickle
import pickletools
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from ..arrays import Array
from .download import PUBLISHED
from .errors import blame_file, require
from .folders import Notes, Place, choose, parse
from .images import chunks, to_uint8, value_range
from .machine import require_memory

# What is left of an array's name without its split, so that x_train and train_x are both x.
IMAGE_KEYS = ("", "images", "imgs", "arr_0", "x", "data")
LABEL_KEYS = ("labels", "targets", "arr_1", "y")
IMAGES = re.compile(r"images[-.]idx3[-.]ubyte(\.gz)?$", re.IGNORECASE)
LABELS = re.compile(r"labels[-.]idx1[-.]ubyte(\.gz)?$", re.IGNORECASE)
BATCH = re.compile(r"(data_batch_\d+|test_batch)(\.bin)?$")
ARCHIVE = re.compile(r"cifar.*\.(tar|tar\.gz|tgz)$", re.IGNORECASE)
CLASSES = PUBLISHED["cifar10"]["class_names"]
VALUES = 3 * 32 * 32
Contents = tuple[Array, Array | None, list[str] | None]  # images, labels, class names


def read_member(archive: Any, name: str) -> Array:
    """One array of an open .npz, unless its header claims more than the memory holds."""
    with archive.zip.open(f"{name}.npy") as file:
        old = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
        if (size := math.prod(shape) * dtype.itemsize) > 2**24:  # a checkpoint has many small ones
            require_memory(size, f"{name}, of shape {shape},")
    return archive[name]


def read_arrays(path: Path, split: str, notes: Notes) -> Contents:
    with blame_file("it is not a whole NumPy file of plain numbers; save it again"):
        if path.suffix.lower() == ".npy":
            require(split != "held out", "it has no splits")
            return as_pixels(npy.open_memmap(path, mode="r"), notes), None, None
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            parsed = {key: parse(key.lower()) for key in archive.files}
            keys = [key for name in IMAGE_KEYS for key in parsed if parsed[key][1] == name]
            require(keys or len(parsed) == 1, f"it holds {archive.files}; name the images 'images'")
            key = choose({key: parsed[key][0] for key in keys or parsed}, split, notes)[0]
            wanted = [(among, name) for among in (parsed[key][0], "") for name in LABEL_KEYS]
            labels = [other for name in wanted for other in parsed if parsed[other] == name]
            names = list(read_member(archive, "class_names")) if "class_names" in parsed else None
            images = as_pixels(read_member(archive, key), notes)
            return images, read_member(archive, labels[0]) if labels else None, names


def as_pixels(array: Array, notes: Notes) -> Array:
    """uint8 (N, H, W, C) with 1, 3 or 4 channels."""
    shape = array.shape
    require(array.dtype.kind in "buif", f"it holds {array.dtype}, not numbers")
    layouts = "N x H x W, N x H x W x C or N x C x H x W"
    require(array.ndim in (3, 4) and array.size, f"its shape is {shape}; images are {layouts}")
    if array.ndim == 3:
        require(shape[2] != 3, f"{shape} looks like one colour image; add an axis in front")
        array = array[..., None]
    else:
        first, last = shape[1] in (1, 3, 4), shape[3] in (1, 3, 4)
        require(first or last, f"its shape {shape} has no axis of 1, 3 or 4 channels")
        if first and (not last or shape[3] == 4 != shape[1]):
            array = array.transpose(0, 2, 3, 1)

    if array.shape[3] == 4:
        alpha = array[:: len(array) // 64 + 1, ..., 3]  # nearly all clear or opaque, if it is one
        clear = array.dtype == np.uint8 or np.isin(alpha, (alpha.min(), alpha.max())).mean() > 0.5
        problem = "its fourth channel is not like transparency, and latents cannot be learned"
        require(clear, f"{problem}; keep one or three channels, or save RGBA as uint8")
        notes.append("transparency shown white")
    if array.dtype == np.uint8 and any(chunk.max() > 1 for chunk in chunks(array)):
        return array
    require_memory(array.size, "converting it to uint8")
    whole = array.dtype.kind != "f" or all((part == part.round()).all() for part in chunks(array))
    black, white = value_range(float(array.min()), float(array.max()), whole, notes)
    pixels = np.empty(array.shape, np.uint8)
    for out, chunk in zip(chunks(pixels), chunks(array), strict=True):
        out[...] = to_uint8(chunk, black, white)
    return pixels


def read_idx(files: dict[Path, Place], split: str, notes: Notes) -> Contents | None:
    """The images, and the labels beside them. The same set may lie there in several forms."""
    splits = {f: files[f][0] or parse(f.name)[0] for f in files if IMAGES.search(f.name)}
    if not splits:
        return None
    found = sorted(choose(splits, split, notes), key=lambda file: len(file.parts))
    sets = sorted({IMAGES.sub("", file.name) for file in found})
    require(len(sets) < 2, f"it holds several IDX sets ({', '.join(sets)}); give one file")
    images = as_pixels(read_tensor(found[0], dimensions=3)[..., None], notes)
    for file in sorted(found[0].parent.iterdir()):
        if LABELS.search(file.name) and LABELS.sub("", file.name) == sets[0] and file.is_file():
            labels = read_tensor(file, dimensions=1)
            require(len(labels) == len(images), f"{len(images)} images have {len(labels)} labels")
            return images, labels, None
    return images, None, None


def read_tensor(path: Path, dimensions: int) -> Array:
    with blame_file(f"{path.name} is cut short or damaged; get it again"), path.open("rb") as raw:
        file = gzip.open(raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw  # browsers unpack .gz
        require(file.read(4) == bytes([0, 0, 8, dimensions]), f"{path.name} is not IDX, of bytes")
        shape = tuple(np.frombuffer(file.read(4 * dimensions), ">u4", dimensions).tolist())
        require_memory(math.prod(shape), f"{path.name}, which says it is {shape},")
        return np.frombuffer(file.read(math.prod(shape) + 1), np.uint8).reshape(shape)


class Pickled:
    """Stands in for NumPy's array classes in a pickle, and only keeps what they were given."""

    def __init__(self, *arguments: Any) -> None:
        self.parts = arguments

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.parts = state


class ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes for Python 2
            return lambda text, _: str.encode(text, "latin-1")
        allowed = name in ("ndarray", "dtype", "_reconstruct", "_frombuffer")
        require(allowed, f"its pickle calls {module}.{name}, which CIFAR's never does")
        return Pickled


def read_batch(name: str, content: bytes) -> tuple[Array, Array]:
    if name.endswith(".bin"):
        records = np.frombuffer(content, np.uint8).reshape(-1, 1 + VALUES)
        return records[:, 1:], records[:, 0]
    for opcode, argument, _ in pickletools.genops(content):  # a wild index makes pickle allocate
        require("PUT" not in opcode.name or int(argument or 0) < len(content), "it is damaged")
    batch = ArraysOnly(io.BytesIO(content), encoding="bytes").load()
    batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in batch.items()}
    parts = batch["data"].parts
    (raw,) = (part for part in parts if isinstance(part, bytes | bytearray))
    order: Any = "F" if any(part is True or part == "F" for part in parts) else "C"
    labels = np.array(batch["labels"], np.uint8)
    return np.frombuffer(raw, np.uint8).reshape((len(labels), VALUES), order=order), labels


def batch_files(sources: list[Path]) -> Iterator[tuple[str, bytes]]:
    for source in sources:
        if BATCH.match(source.name):
            yield source.name, source.read_bytes()
            continue
        with tarfile.open(source) as archive:  # read in memory: nothing is unpacked onto the disk
            for member in archive:
                name = Path(member.name).name
                if BATCH.match(name) and member.isfile() and (file := archive.extractfile(member)):
                    require_memory(3 * member.size, name)
                    yield name, file.read()
            while archive.fileobj.read(2**20):  # gzip's checksum is at the very end
                pass


def read_cifar(files: list[Path], split: str, notes: Notes) -> Contents | None:
    """From the batch files of one folder, or else from one archive. Often both lie there."""
    sources = [file for file in files if BATCH.match(file.name)]
    sources = [file for file in sources if file.parent == sources[0].parent]
    sources = sources or [file for file in files if ARCHIVE.search(file.name)][:1]
    if not sources:
        return None
    with blame_file("it is cut short, damaged or not CIFAR-10; get it again"):
        contents = dict(batch_files(sources))
        require(contents, "it holds no CIFAR-10 batches; unpack it, and give the folder")
        wanted = choose({name: parse(name)[0] for name in sorted(contents)}, split, notes)
        names = {name.removesuffix(".bin"): name for name in wanted}
        batches = [read_batch(name, contents[name]) for name in names.values()]
        rows, labels = (np.concatenate(part) for part in zip(*batches, strict=True))
        require(labels.max() < len(CLASSES), f"it has a label {labels.max()}; CIFAR-10's end at 9")
    return rows.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1).copy(), labels, CLASSES
