import io
import struct
import subprocess
import sys
import tracemalloc
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest

import ddpm_np
from ddpm_np.app.memory import network_memory
from tests.helpers import ROOT, TINY, blobs


def write_files_that_claim_too_much():
    Path("images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, 2**31, 28, 28))
    header = io.BytesIO()
    fields = {"descr": "|u1", "fortran_order": False, "shape": (10**7, 32, 32, 3)}
    np.lib.format.write_array_header_1_0(header, fields)
    Path("huge.npy").write_bytes(header.getvalue())
    with zipfile.ZipFile("huge.npz", "w") as archive:
        archive.writestr("images.npy", header.getvalue())
    png = b"\x89PNG\r\n\x1a\n"
    for chunk in (b"IHDR" + struct.pack(">2I5B", 60_000, 60_000, 8, 2, 0, 0, 0), b"IDAT"):
        png += struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    Path("huge.png").write_bytes(png)
    np.save("two.npy", blobs(2))


@pytest.mark.skipif(sys.platform != "linux", reason="needs ulimit -v")
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--data images-idx3-ubyte", "1,683.6 GB"),
        ("--data huge.npz", "30.7 GB"),
        ("--data huge.npy", "not a whole NumPy file"),
        ("--data huge.png", "exceeds limit"),
        ("--data two.npy --image-size 224 --attention 224", "--attention on smaller maps"),
        ("--data two.npy --preset lsun256", "there is 3.1 GB"),
        ("--image-size 2048", "resized images would need"),
    ],
)
def test_too_much_is_refused_under_a_memory_cap(flags, cause):
    write_files_that_claim_too_much()
    capped = [
        "sh",
        "-c",
        'ulimit -v 3000000; OPENBLAS_NUM_THREADS=1 exec "$@"',
        "sh",
        sys.executable,
    ]
    line = [*capped, ROOT / "train.py", "--device", "cpu", "--threads", "2", *flags.split()]
    result = subprocess.run(line, capture_output=True, text=True)
    assert result.returncode == 2 and cause in result.stderr and not Path("runs").exists()


def peak_bytes(function, *args, **options):
    tracemalloc.start()
    try:
        return function(*args, **options), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("attention", [(), (32,)])
def test_the_estimate_is_near_the_real_peak(attention):
    options = TINY | {"width": 16, "attention": attention, "max_steps": 1}
    model, peak = peak_bytes(ddpm_np.train, blobs(8, size=(32, 32)), **options)
    assert 0.7 < network_memory(model.backend, model.unet, 8, training=True) / peak < 1.5


def test_sampling_memory_is_flat_in_the_number_of_images(tiny_run, monkeypatch):
    monkeypatch.setattr(sys, "intern", str)  # or pathlib may make Python's table of names grow
    model = ddpm_np.load(tiny_run, device="cpu", threads=1)
    model.sample(32, steps=1)
    few, many = (peak_bytes(ddpm_np.sample, model, num_samples=n, steps=1)[1] for n in (128, 1280))
    assert many - few < (1280 - 128) * 64
