"""Seeded property tests: however a file is damaged, it loads or gives a UserError."""

import io
import zipfile
from pathlib import Path

import numpy as np
import pytest

from ddpm_np import UserError, load_data
from ddpm_np.io.checkpoint import load_checkpoint
from tests.helpers import ROOT
from tests.io.formats import COLOUR, GREY, LABELS, archive, cifar_batch, cifar_files, idx


def saved(save, **arrays):
    save(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def images_of(path):
    images = load_data(path).images
    assert images.dtype == np.uint8 and images.ndim == 4 and images.size
    return images


def weights_of(path):
    return load_checkpoint(path, "ema")[1]["ema"]


def damaged(content, rng):
    """A cut, an insertion or some changed bytes; most often near an end, where the structure is."""
    near = int(rng.exponential(40)) % len(content)
    at = rng.choice([near, len(content) - 1 - near, rng.integers(len(content))])
    junk = rng.choice([b"\xff" * 4, b"\x00" * 4, rng.bytes(1), rng.bytes(8)])
    tail = ([b"", junk + content[at:]] + 3 * [junk + content[at + len(junk) :]])[rng.integers(5)]
    return content[:at] + tail


FILES = {  # the content, and whether the format has a checksum
    "train-images-idx3-ubyte": (idx(GREY[..., 0]), False),
    "train-images-idx3-ubyte.gz": (idx(GREY[..., 0], zipped=True), True),
    "data_batch_1": (cifar_batch(slice(2), "python 2"), False),
    "data_batch_2": (cifar_batch(slice(2), "4"), False),
    "data_batch_1.bin": (cifar_batch(slice(2), "binary"), False),
    "cifar-10.tar.gz": (archive(cifar_files("binary")), True),
    "uint8.npy": (saved(np.save, arr=GREY), False),
    "float.npy": (saved(np.save, arr=GREY / np.float32(255)), False),
    "plain.npz": (saved(np.savez, images=GREY, labels=LABELS), True),
    "packed.npz": (saved(np.savez_compressed, images=COLOUR), True),
    "checkpoint.npz": (None, True),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_never_gives_a_traceback(name):
    (content, has_checksum), read, trials = FILES[name], images_of, 150
    if content is None:
        content = (ROOT / "tests/fixtures/version_1" / name).read_bytes()
        read, trials = weights_of, 60
    path, rng, refused = Path(name), np.random.default_rng(0), 0
    path.write_bytes(content)
    whole = np.array(read(path))
    for _ in range(trials):
        path.write_bytes(damaged(content, rng))
        try:
            assert np.array_equal(read(path), whole) or not has_checksum
        except UserError as error:
            refused += name in str(error)
    assert refused > trials // 5


@pytest.mark.parametrize("count", [10**5, 10**15])
def test_an_array_that_claims_more_than_it_holds(count):
    header = {"descr": "|u1", "fortran_order": False, "shape": (count, 32, 32)}
    with zipfile.ZipFile("a.npz", "w") as packed, packed.open("images.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(UserError, match=r"not a whole NumPy file|would need about"):
        load_data("a.npz")
