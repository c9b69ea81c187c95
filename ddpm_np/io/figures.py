"""Images laid out side by side."""

import math
from pathlib import Path

import numpy as np
from PIL import Image

from ..arrays import Array
from ..forward import from_pixels, q_sample, to_pixels
from .images import to_image

GAP = 2


def grid(images: Array, columns: int | None = None, period: int = 1) -> Image.Image:
    """uint8 (N, H, W, C) side by side. Small ones are enlarged, pixel for pixel.

    Where classes come round every `period` images, each keeps to its own columns if there is room.
    """
    zoom = max(1, 64 // max(images.shape[1:3]))
    images = images.repeat(zoom, axis=1).repeat(zoom, axis=2)
    N, H, W, C = images.shape
    period = period if period <= min(N, 20) else 1
    columns = columns or period * math.ceil(math.sqrt(N) / period)
    shape = (math.ceil(N / columns) * (H + GAP) + GAP, columns * (W + GAP) + GAP, C)
    sheet = np.full(shape, 255, np.uint8)
    for i, image in enumerate(images):
        top, left = GAP + i // columns * (H + GAP), GAP + i % columns * (W + GAP)
        sheet[top : top + H, left : left + W] = image
    return to_image(sheet)


def save_data_picture(path: Path, images: Array, abar: Array) -> None:
    """Four rows of training images, then four of them on their way from t = 0 to T."""
    rng, columns = np.random.default_rng(0), 10
    shown = images[np.resize(rng.permutation(len(images)), 4 * columns)]
    x_0 = from_pixels(shown[:4]).repeat(columns, axis=0)
    t = np.tile(np.linspace(0, len(abar) - 1, columns).round().astype(int), 4)
    x_t = q_sample(x_0, rng.standard_normal(x_0.shape), abar[t].reshape(-1, 1, 1, 1))
    grid(np.concatenate([shown, to_pixels(x_t)]), columns).save(path)


def save_before_and_after(path: Path, before: Array, after: Array) -> None:
    """Rows that each start with the user's image, (H, W, 3), and go on with up to eight results."""
    after = np.broadcast_to(after[:32], (*after[:32].shape[:3], 3))
    rows = [[before, *after[start : start + 8]] for start in range(0, len(after), 8)]
    grid(np.concatenate(rows), len(rows[0])).save(path)


def save_trajectory(folder: Path, frames: Array, final: Array) -> None:
    """`frames` are uint8 (time, N, 2, H, W, C): x_t, and the x_0 predicted from it."""
    frames = np.concatenate([frames, np.stack([final, final], axis=1)[None]])
    shape = final.shape[1:]
    film = [grid(frame.swapaxes(0, 1).reshape(-1, *shape), len(final)) for frame in frames]
    milliseconds = [max(80, 2000 // len(film))] * (len(film) - 1) + [2000]
    film[0].save(
        folder / "trajectory.gif",
        save_all=True,
        append_images=film[1:],
        duration=milliseconds,
        loop=0,
    )
    moments = np.unique(np.linspace(0, len(frames) - 1, 11).round().astype(int))
    strip = np.moveaxis(frames[moments, :3], 0, 2)  # two rows an image; time runs to the right
    grid(strip.reshape(-1, *shape), len(moments)).save(folder / "trajectory.png")
