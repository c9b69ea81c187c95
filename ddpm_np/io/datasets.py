"""Training data from any source, as uint8 images of one size."""

import os
import re
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass, field, replace
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..arrays import Array
from .download import PUBLISHED, cached
from .errors import UserError, blame_file, checked, explaining, require, require_choice, require_int
from .folders import Notes, Place, choose, list_files, note_left_out
from .images import NOT_PICTURES, Size, conform, read_pictures
from .numpy_files import as_pixels, read_arrays, read_cifar, read_idx
from .settings import MAX_SIDE

BUNDLED = Path(__file__).parent.parent / "data" / "fashion_mnist_4096.npz"
ImageSize = Any  # 32, "32", "24x32" or (24, 32)
COPIED_BYTES = 2**28  # a .npy up to this is copied, so that nothing can change it in mid-run
HELD_OUT_FILES = 512
CONVERT = "unpack any archive, and convert other files to PNG, JPEG or one N x H x W x C .npy"
STACK = (
    "give a .npy or .npz file itself. If each .npy is one image, give the all.npy that this writes "
    'in their folder: python -c "import glob, numpy; '
    "numpy.save('all', [numpy.load(f) for f in sorted(glob.glob('*.npy'))])\""
)


@dataclass
class Dataset:
    images: Array  # uint8 (N, H, W, C)
    labels: Array | None = None  # int64 (N,)
    class_names: list[str] | None = None
    why_no_labels: str = (
        "it has fewer than two classes; put every image in a sub-folder named after its class, "
        "or save arrays named `images` and `labels` in one .npz"
    )
    notes: Notes = field(default_factory=list)
    stamp: tuple[Any, ...] = ()  # of the file that the images are mapped from

    @property
    def summary(self) -> str:
        count, *shape = self.images.shape
        head = f"{count:,} {'images' if count > 1 else 'image'} of {'x'.join(map(str, shape))}"
        classes = len(np.unique([] if self.labels is None else self.labels))
        return "; ".join([f"{head} in {classes:,} classes" if classes > 1 else head, *self.notes])

    def require_unchanged(self) -> None:
        """Once it is rewritten, a mapped file gives other pixels, or SIGBUS."""
        mapped = self.stamp and isinstance(self.images, np.memmap)
        if mapped and self.stamp != stamp_of(self.images):
            raise UserError(f"{self.stamp[0]} was changed or moved while in use; put it back")


def stamp_of(images: Array) -> tuple[Any, ...]:
    file = getattr(images, "filename", None) or ""
    return (file, os.path.getsize(file), os.path.getmtime(file)) if os.path.exists(file) else ()


@checked({})
def load_data(
    data: Any = None,
    image_size: ImageSize = None,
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
    name = data if is_path(data) else "the bundled Fashion-MNIST" if data is None else "the array"
    notes = [f"read from {name}"]
    with explaining(f"cannot use {name} as data"):
        if data is None or is_path(data):
            found = read_source(BUNDLED if data is None else data, size, split, notes)
        else:
            found = data if isinstance(data, Dataset) else Dataset(data)
            found.require_unchanged()
            with blame_file("its images must be arrays of one size; or give a folder of files"):
                images = np.asanyarray(found.images)
            notes = list(found.notes or notes)
            loaded = found.notes and images.dtype == np.uint8 and images.ndim == 4 and len(images)
            found = labelled(replace(found, images=images if loaded else as_pixels(images, notes)))
    images = conform(found.images, size, channels, notes)
    if isinstance(images, np.memmap) and images.nbytes <= COPIED_BYTES:
        images = np.array(images)
    return replace(found, images=images, notes=notes, stamp=stamp_of(images))


def load_held_out(data: Any, image_size: ImageSize, channels: int) -> Dataset | None:
    """The source's validation or else test split, if it has one that can be read."""
    size, notes = parse_size(image_size), ["held out"]
    with suppress(UserError), redirect_stderr(StringIO()):
        require(is_path(data), "an array has no splits")
        found = read_source(data, size, "held out", notes)
        return replace(found, images=conform(found.images, size, channels, notes), notes=notes)
    return None


def require_contrast(dataset: Dataset) -> None:
    """Training needs this. It takes quantiles, so that a few odd images cannot hide the rest."""
    some = np.random.default_rng(0).permutation(len(dataset.images))[:256]
    low = np.quantile([dataset.images[i].min(axis=(0, 1)) for i in some], 0.1, axis=0)
    high = np.quantile([dataset.images[i].max(axis=(0, 1)) for i in some], 0.9, axis=0)
    problem = f"the images are blank or nearly so, from {low.min():.0f} to {high.max():.0f} of 255"
    cure = "Stretch their values to 0..255, in 8 bits; put light shapes on a dark, opaque ground"
    clear = (high - low).max() >= 32 and high.max() >= 64
    require(clear, f"{problem} ({dataset.summary}). {cure}")


def parse_size(size: ImageSize) -> Size:
    text = "x".join(map(str, np.atleast_1d(size))).lower()
    require(re.fullmatch(r"\d+(x\d+)?", text), f"--image-size must be N or HxW, not {size!r}")
    sides = [int(side) for side in text.split("x")]
    for side in sides:
        require_int("--image-size", side, 1, MAX_SIDE)
    return sides[0], sides[-1]


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def is_name(source: Any) -> bool:
    """A user's own folder of that name comes first."""
    return isinstance(source, str) and source in PUBLISHED and not os.path.exists(source)


def source_of(data: Any) -> str | None:
    """How to find it again: a name, a full path, "" for the bundled images, None for an array."""
    if data is None or is_name(data):
        return data or ""
    return str(Path(data).expanduser().absolute()) if is_path(data) else None


def read_source(source: Any, size: Size | None, split: str, notes: Notes) -> Dataset:
    if is_name(source):
        found = read_source(cached(str(source), split), size, split, notes)
        return replace(found, class_names=PUBLISHED[str(source)]["class_names"])
    path = Path(source).expanduser()
    require(path.exists(), f"there is no such file or folder; the names are {', '.join(PUBLISHED)}")
    is_run = all(os.path.exists(path / name) for name in ("checkpoint.npz", "log.csv"))
    require(not is_run, "it is a run's folder, whose pictures are previews; give the images' own")
    samples = [path / n for n in ("samples.npz", "images", "grid.png") if os.path.exists(path / n)]
    if len(samples) > 1:
        path, notes[0] = samples[0], f"read from {samples[0]}"
    if path.is_file() and path.suffix.lower() in (".npy", ".npz"):
        return labelled(Dataset(*read_arrays(path, split, notes)))

    files: dict[Path, Place] = list_files(path, notes) if path.is_dir() else {path: ("", ())}
    ends = {end for end, kind in Image.registered_extensions().items() if kind not in NOT_PICTURES}
    pictures = {file: files[file][0] for file in files if file.suffix.lower() in ends}
    if packed := read_idx(files, split, notes) or read_cifar(list(files), split, notes):
        note_left_out(pictures, "for the dataset files beside them", notes)
        return labelled(Dataset(*packed))
    note_left_out((file for file in files if file not in pictures), "as unsupported", notes)
    if not pictures:
        cure = STACK if any(file.suffix.lower() in (".npy", ".npz") for file in files) else CONVERT
        raise UserError("; ".join(["it holds no image files, IDX or CIFAR-10", *notes[1:], cure]))
    chosen = choose(pictures, split, notes)
    note_left_out(sorted(pictures.keys() - chosen), "as not of that split", notes)
    chosen = chosen[:: (len(chosen) - 1) // HELD_OUT_FILES + 1 if split == "held out" else 1]
    images, paths = read_pictures(chosen, size, notes)
    folders = [files[path][1] for path in paths]
    # The classes are the first level at which the folders differ. Any above it are wrappers.
    depth = max(1, *map(len, folders)) - 1
    depth = next((i for i in range(depth) if len({f[i : i + 1] for f in folders}) > 1), depth)
    strays = [path for path in paths if len(files[path][1]) <= depth]
    if not strays:
        return labelled(Dataset(images, [below[depth] for below in folders]))
    why = f"images such as {strays[0]} lie beside the class folders; move them in, or away"
    return Dataset(images, why_no_labels=why) if len(strays) < len(paths) else Dataset(images)


def labelled(data: Dataset) -> Dataset:
    """Labels may be class numbers, names or one-hot rows. Anything else is left out."""
    if data.labels is None:
        return replace(data, class_names=None)
    labels, names, count = np.asarray(data.labels), data.class_names, len(data.images)
    if labels.ndim == 2 and labels.shape[1] > 1 and ((labels == 1).sum(axis=1) == 1).all():
        labels = labels.argmax(axis=1) if np.isin(labels, (0, 1)).all() else labels
    if labels.shape not in ((count,), (count, 1)) or labels.dtype.kind == "O":
        why = f"its labels are {labels.shape} {labels.dtype}; give {count:,} numbers or names"
        return replace(data, labels=None, class_names=None, why_no_labels=why)
    labels = labels.ravel()
    if not names and labels.dtype.kind in "iu" and labels.max() < 2**16:
        names = [str(number) for number in range(int(labels.max()) + 1)]
    if not (names and np.isin(labels, np.arange(len(names))).all()):
        values, labels = np.unique(labels, return_inverse=True)
        names = list(values)
        if all(str(name).isdecimal() for name in names):  # 2 comes before 10
            order = np.argsort([float(name) for name in names], kind="stable")
            labels, names = np.argsort(order)[labels], [names[i] for i in order]
    names = [n.decode(errors="replace") if isinstance(n, bytes) else str(n) for n in names]
    return replace(data, labels=labels.astype(np.int64), class_names=names)
