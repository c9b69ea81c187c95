"""CIFAR-10's Python and binary editions, unpacked or as the archive."""

import io
import pickle
import pickletools
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from ..arrays import Array
from .errors import require
from .machine import require_memory
from .numpy_files import FEWER, blame_file

BATCH = re.compile(r"(data_batch_\d+|test_batch)(\.bin)?$")
ARCHIVE = re.compile(r"cifar.*\.(tar|tar\.gz|tgz)$", re.IGNORECASE)
CLASSES = "airplane automobile bird cat deer dog frog horse ship truck".split()
VALUES = 3 * 32 * 32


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
        from_numpy = module.partition(".")[0] == "numpy"
        allowed = from_numpy and name in ("ndarray", "dtype", "_reconstruct", "_frombuffer")
        require(allowed, f"its pickle calls {module}.{name}, which CIFAR's never does")
        return Pickled


def from_pickle(content: bytes) -> tuple[Array, Array]:
    for opcode, argument, _ in pickletools.genops(content):  # a wild index makes pickle allocate
        require("PUT" not in opcode.name or int(argument or 0) < len(content), "it is damaged")
    batch = ArraysOnly(io.BytesIO(content), encoding="bytes").load()
    batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in batch.items()}
    parts = batch["data"].parts
    (raw,) = (part for part in parts if isinstance(part, bytes | bytearray))
    fortran = any(part is True or part == "F" for part in parts)
    labels = np.array(batch["labels"], np.uint8)
    order: Any = "F" if fortran else "C"
    return np.frombuffer(raw, np.uint8).reshape((len(labels), VALUES), order=order), labels


def from_binary(content: bytes) -> tuple[Array, Array]:
    records = np.frombuffer(content, np.uint8).reshape(-1, 1 + VALUES)
    return records[:, 1:], records[:, 0]


def batch_files(sources: list[Path]) -> Iterator[tuple[str, bytes]]:
    for source in sources:
        if BATCH.match(source.name):
            yield source.name, source.read_bytes()
            continue
        with tarfile.open(source) as archive:  # read in memory: nothing is unpacked onto the disk
            for member in archive:
                name = PurePosixPath(member.name).name
                if BATCH.match(name) and member.isfile() and (file := archive.extractfile(member)):
                    require_memory(3 * member.size, name, FEWER)
                    yield name, file.read()
            while archive.fileobj.read(2**20):  # gzip's checksum is at the very end
                pass


def find_cifar(files: list[Path]) -> list[Path]:
    """The batch files of one folder, or else one archive. Often both lie there."""
    batches = [file for file in files if BATCH.match(file.name)]
    if batches:
        return [file for file in batches if file.parent == batches[0].parent]
    return [file for file in files if ARCHIVE.search(file.name)][:1]


def read_cifar(sources: list[Path], split: str) -> tuple[Array, Array]:
    """The images and labels of `split`, or of the other one if that is all there is."""
    with blame_file("it is cut short, damaged or not CIFAR-10; get it again"):
        contents = dict(batch_files(sources))
        require(contents, "it holds no CIFAR-10 batches; unpack it, and give the folder")
        wanted = [name for name in contents if name.startswith("test") == (split == "test")]
        names = {name.removesuffix(".bin"): name for name in sorted(wanted or contents)}
        batches = [
            (from_binary if name.endswith(".bin") else from_pickle)(contents[name])
            for name in names.values()
        ]
        rows, labels = (np.concatenate(part) for part in zip(*batches, strict=True))
        require(labels.max() < len(CLASSES), f"it has a label {labels.max()}; CIFAR-10's end at 9")
    return np.ascontiguousarray(rows.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)), labels
