"""The pictures that runs write: images side by side, and line charts. Pillow draws them."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from ..arrays import Array
from ..forward import from_pixels, q_sample, to_pixels
from .images import to_image

GAP = 2
MOST_PIXELS = 1.2e6  # in a picture: even of noise, that is under 4 MB
LEFT, TOP, RIGHT, BOTTOM = 56, 28, 696, 364  # of a chart's frame
DARK, LIGHT, ORANGE = "#1a5fb4", "#c9dbef", "#d9600b"


def grid(images: Any, columns: int | None = None, period: int = 1) -> Image.Image:
    """uint8 images (H, W, C) side by side. Small ones are enlarged, pixel for pixel.

    Where classes come round every `period` images, each keeps to its own columns if there is room.
    """
    N, (H, W, C) = len(images), images[0].shape
    room = math.sqrt(MOST_PIXELS / (N * H * W))
    zoom = room if room < 1 else max(1, min(int(room), 64 // max(H, W)))
    H, W = max(1, int(zoom * H)), max(1, int(zoom * W))
    period = period if period <= min(N, 20) else 1
    columns = columns or period * math.ceil(math.sqrt(N) / period)
    size = columns * (W + GAP) + GAP, math.ceil(N / columns) * (H + GAP) + GAP
    sheet = Image.new("L" if C == 1 else "RGB", size, "white")
    for i, image in enumerate(images):
        place = GAP + i % columns * (W + GAP), GAP + i // columns * (H + GAP)
        sheet.paste(to_image(image).resize((W, H), Image.Resampling.BOX), place)
    return sheet


def save_data_picture(path: Path, images: Any, abar: Array) -> None:
    """Four rows of training images, then four of them on their way from t = 0 to T."""
    rng, columns = np.random.default_rng(0), 10
    shown = list(images[np.resize(rng.permutation(len(images)), 4 * columns)])
    for x_0 in map(from_pixels, shown[:4]):
        for t in np.linspace(0, len(abar) - 1, columns).round().astype(int):
            shown.append(to_pixels(q_sample(x_0, rng.standard_normal(x_0.shape), abar[t])))
    grid(shown, columns).save(path)


def save_before_and_after(path: Path, before: Array, after: Array) -> None:
    """Rows that each start with the user's image, and go on with up to eight results."""
    before, after = np.broadcast_arrays(before, after[:32])  # a hole is shown in colour
    rows = [[before[0], *after[start : start + 8]] for start in range(0, len(after), 8)]
    grid(np.concatenate(rows), len(rows[0])).save(path)


def save_trajectory(folder: Path, frames: Array) -> None:
    """`frames` are uint8 (N, 2 times + 1, H, W, C): each x_t and its x_0, and then the image."""
    x_t = frames[:, ::2]
    x_0 = np.concatenate([frames[:, 1::2], frames[:, -1:]], axis=1)
    film = [grid([*x_t[:, i], *x_0[:, i]], len(frames)) for i in range(x_t.shape[1])]
    for picture in film:
        picture.thumbnail((600, 600))
    milliseconds = [max(80, 2000 // len(film))] * (len(film) - 1) + [2000]
    gif = folder / "trajectory.gif"
    film[0].save(gif, save_all=True, append_images=film[1:], duration=milliseconds, loop=0)
    moments = np.unique(np.linspace(0, len(film) - 1, 11).round().astype(int))
    rows = [row[moments] for pair in zip(x_t[:3], x_0[:3], strict=True) for row in pair]
    grid(np.concatenate(rows), len(moments)).save(folder / "trajectory.png")


def round_ticks(low: float, high: float) -> Array:
    """About five round numbers, which enclose `low` and `high`."""
    span = high - low or high or 1
    unit = 10.0 ** math.floor(math.log10(span / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if span / (unit * factor) < 8)
    return step * np.arange(math.floor(low / step), math.ceil((low + span) / step) + 1)


def chart(title: str, lines: list[Any], ceiling: float = np.inf) -> Image.Image:
    """`lines` are (name, colour, x, y). What is above the `ceiling` runs along the top."""
    lines = [(*key, x[ok], y[ok]) for *key, x, y in lines if (ok := np.isfinite(y)).any()]
    xs, ys = (np.concatenate([line[axis] for line in lines]) for axis in (2, 3))
    across, up = round_ticks(0, xs.max()), round_ticks(ys.min(), min(ys.max(), ceiling))
    picture = Image.new("RGB", (RIGHT + 24, BOTTOM + 36), "white")
    draw = ImageDraw.Draw(picture)
    draw.text((LEFT, 8), title, "black")
    columns, rows = np.linspace(LEFT, RIGHT, len(across)), np.linspace(BOTTOM, TOP, len(up))
    for y, row in zip(up, rows, strict=True):
        draw.line([(LEFT, row), (RIGHT, row)], "#e4e4e4")
        draw.text((6, row - 6), f"{y:.4g}", "black")
    for x, column in zip(across, columns, strict=True):
        draw.text((column - 8, BOTTOM + 8), f"{x:,.7g}", "black")
    for i, (name, colour, x, y) in enumerate(lines, 1):
        points = zip(np.interp(x, across, columns), np.interp(y, up, rows), strict=True)
        draw.line(list(points), colour, 2)
        draw.line([(RIGHT - 220, TOP + 14 * i), (RIGHT - 200, TOP + 14 * i)], colour, 2)
        draw.text((RIGHT - 194, TOP + 14 * i - 6), name, "black")
    draw.rectangle((LEFT, TOP, RIGHT, BOTTOM), outline="black")
    return picture


def loss_chart(log: Array, measured: Array) -> Image.Image:
    """From the columns of log.csv and of held_out.csv."""
    parts = np.array_split(log[:2], min(200, log.shape[1]), axis=1)
    middles, means = np.transpose([part.mean(axis=1) for part in parts])
    steps, held_out, train = measured[:, measured[0] > 0]
    lines = [("the batches, as trained on", LIGHT, middles, means)]
    lines.append(("training images, at fixed noise", DARK, steps, train))
    lines.append(("held-out images, at fixed noise", ORANGE, steps, held_out))
    return chart("loss by step", lines, np.nanmax([1.4 * np.nanmedian(means), *held_out, *train]))
