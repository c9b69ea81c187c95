"""Writing samples as they arrive, so that memory stays flat however many there are."""

import zipfile
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import numpy as np

from ..arrays import Array
from .images import to_image
from .outputs import atomic_write

KEPT = 100


def write_samples(
    folder: Path, batches: Iterable[Array], shape: tuple[int, ...], extras: dict[str, Array]
) -> Array:
    """Write images/ and samples.npz, and return the first images, for a grid."""
    (folder / "images").mkdir()
    digits, first = max(5, len(str(shape[0] - 1))), []
    with atomic_write(folder / "samples.npz") as file, zipfile.ZipFile(file, "w") as archive:
        for name, values in extras.items():
            with archive.open(f"{name}.npy", "w") as array:
                np.save(array, values)
        with archive.open("arr_0.npy", "w", force_zip64=True) as array:
            header = {"descr": "|u1", "fortran_order": False, "shape": tuple(map(int, shape))}
            np.lib.format.write_array_header_1_0(array, header)
            for index, image in enumerate(chain.from_iterable(batches)):
                array.write(image.tobytes())
                to_image(image).save(folder / "images" / f"{index:0{digits}}.png")
                if index < KEPT:
                    first.append(image)
    return np.stack(first)
