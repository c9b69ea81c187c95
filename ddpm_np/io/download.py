"""The datasets that can be asked for by name. Each is downloaded once."""

import hashlib
import json
import os
from pathlib import Path

from .errors import require
from .folders import parse
from .progress import progress_bar

# For each name: its `url`, the `md5` of each file as its makers publish it, and its `class_names`.
PUBLISHED = json.loads((Path(__file__).parents[1] / "data" / "published.json").read_bytes())


def cached(name: str, split: str) -> Path:
    """The dataset's folder in the cache. A file that is there already is taken as it is."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ddpm_np", name)
    for file, md5 in PUBLISHED[name]["md5"].items():
        needed = parse(file)[0] in ("", split) or split == "held out"
        if needed and not (folder / file).exists():
            folder.mkdir(parents=True, exist_ok=True)
            fetch(PUBLISHED[name]["url"] + file, folder / file, md5)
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
