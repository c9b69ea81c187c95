"""The datasets that can be asked for by name. Each is downloaded once."""

import hashlib
import os
from pathlib import Path
from typing import NamedTuple

from .errors import require
from .folders import parse
from .numpy_files import CLASSES
from .progress import progress_bar


class Published(NamedTuple):
    url: str
    md5: dict[str, str]  # by file name, as their makers publish them
    class_names: list[str]


PUBLISHED = {
    "mnist": Published(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        {
            "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
        },
        list("0123456789"),
    ),
    "fashion-mnist": Published(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        {
            "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
        },
        "t-shirt trouser pullover dress coat sandal shirt sneaker bag ankle-boot".split(),
    ),
    "cifar10": Published(
        "https://www.cs.toronto.edu/~kriz/",
        {"cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530"},
        CLASSES,
    ),
}


def cached(name: str, split: str) -> Path:
    """The dataset's folder in the cache. A file that is there already is taken as it is."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ddpm_np", name)
    for file, md5 in PUBLISHED[name].md5.items():
        needed = parse(file)[0] in ("", split) or split == "held out"
        if needed and not (folder / file).exists():
            folder.mkdir(parents=True, exist_ok=True)
            fetch(PUBLISHED[name].url + file, folder / file, md5)
    return folder


def fetch(url: str, path: Path, md5: str) -> None:
    """Go on from what arrived before. Processes that do so at once write the same bytes."""
    import http.client  # here, because importing these slows every command's start
    import urllib.request

    partial = path.with_name(f"{path.name}.partial")
    start = max(0, partial.stat().st_size - 1) if partial.exists() else 0  # never an empty range
    request = urllib.request.Request(url, headers={"Range": f"bytes={start}-"})
    try:
        with urllib.request.urlopen(request, timeout=30) as response:
            partial.touch()
            bar = progress_bar(path.name, response.length or 0, "byte", unit_scale=True)
            with bar, partial.open("r+b", buffering=0) as file:
                file.seek(start if response.status == 206 else 0)  # a server may ignore the range
                while chunk := response.read1(2**18):
                    bar.update(file.write(chunk))
                os.fsync(file.fileno())
            if response.length:
                raise OSError("the connection broke")
        if hashlib.md5(partial.read_bytes(), usedforsecurity=False).hexdigest() != md5:
            partial.unlink()
            raise OSError("what arrived does not match its checksum")
        partial.replace(path)
    except (OSError, http.client.HTTPException) as error:
        cure = f"Try again, which resumes it, or fetch {url} and save it as {path}"
        require(path.exists(), f"the download failed ({error}). {cure}")  # or another finished it
