"""The datasets that can be asked for by name. Each is downloaded once."""

import hashlib
import os
from pathlib import Path
from typing import NamedTuple

from .cifar import CLASSES
from .errors import UserError
from .outputs import atomic_write
from .progress import progress_bar


class Published(NamedTuple):
    url: str
    md5: dict[str, dict[str, str]]  # by split, then by file name, as their makers publish them
    class_names: list[str]


def idx_files(*md5: str) -> dict[str, dict[str, str]]:
    return {
        split: {f"{stem}-images-idx3-ubyte.gz": images, f"{stem}-labels-idx1-ubyte.gz": labels}
        for split, stem, images, labels in (
            ("train", "train", *md5[:2]),
            ("test", "t10k", *md5[2:]),
        )
    }


CIFAR_FILE = {"cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530"}
PUBLISHED = {
    "mnist": Published(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        idx_files(
            "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "d53e105ee54ea40749a09fcbcd1e9432",
            "9fb629c4189551a2d022fa330f9573f3",
            "ec29112dd5afa0611ce80d1b7f02629c",
        ),
        list("0123456789"),
    ),
    "fashion-mnist": Published(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        idx_files(
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "25c81989df183df01b3e8a0aad5dffbe",
            "bef4ecab320f06d8554ea6380940ec79",
            "bb300cfdad3c16e7a12a480ee83cd310",
        ),
        "t-shirt trouser pullover dress coat sandal shirt sneaker bag ankle-boot".split(),
    ),
    "cifar10": Published(
        "https://www.cs.toronto.edu/~kriz/", {"train": CIFAR_FILE, "test": CIFAR_FILE}, CLASSES
    ),
}


def cached(name: str, split: str) -> Path:
    """The dataset's folder in the cache. A file that is there already is taken as it is."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ddpm_np", name)
    for file, md5 in PUBLISHED[name].md5[split].items():
        if not (folder / file).exists():
            folder.mkdir(parents=True, exist_ok=True)
            fetch(PUBLISHED[name].url + file, folder / file, md5)
    return folder


def fetch(url: str, path: Path, md5: str) -> None:
    import http.client  # here, because importing these slows every command's start
    import urllib.request

    digest = hashlib.md5(usedforsecurity=False)
    try:
        with (
            urllib.request.urlopen(url, timeout=30) as response,
            atomic_write(path, shared=True) as file,
            progress_bar(path.name, response.length or 0, "byte", unit_scale=True) as bar,
        ):
            while chunk := response.read(2**18):
                file.write(chunk)
                digest.update(chunk)
                bar.update(len(chunk))
            if digest.hexdigest() != md5:
                raise OSError("what arrived does not match its checksum")
    except (OSError, http.client.HTTPException) as error:
        raise UserError(
            f"the download failed ({error}). Try again, or fetch {url} and save it as {path}"
        ) from error
