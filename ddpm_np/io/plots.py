"""Line charts, drawn with Pillow alone."""

import math

import numpy as np
from PIL import Image, ImageDraw

from ..arrays import Array

SIZE = 720, 400
LEFT, TOP, RIGHT, BOTTOM = 56, 28, 696, 364
DARK, LIGHT, ORANGE = "#1a5fb4", "#c9dbef", "#d9600b"


def round_ticks(high: float) -> Array:
    """About five round numbers from 0 to `high`."""
    unit = 10.0 ** math.floor(math.log10(high / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if high / (unit * factor) < 8)
    return np.arange(0, high * 1.0001, step)


def round_log_ticks(low: float, high: float) -> list[float]:
    powers = 10.0 ** np.arange(math.floor(math.log10(low)), math.log10(high))
    for digits in ([1], [1, 2, 5], range(1, 10), np.arange(1, 10, 0.2)):
        if len(ticks := [y for y in np.outer(powers, digits).flat if low <= y <= high]) > 3:
            break
    return ticks


def chart(title: str, lines: dict[str, tuple[str, Array, Array]], log: bool) -> Image.Image:
    """`lines` are (colour, x, y) by name. x starts at 0; so does y, unless it is logarithmic."""
    xs, ys = (np.concatenate([line[axis] for line in lines.values()]) for axis in (1, 2))
    width = max(xs.max(), 1e-9)
    low, high = ys.min() / 1.1 if log else 0, max(ys.max() * 1.1, 1e-9)
    scale = np.log if log else np.asarray

    def across(x: Array) -> Array:
        return LEFT + (RIGHT - LEFT) * x / width

    def down(y: Array) -> Array:
        return BOTTOM - (BOTTOM - TOP) * (scale(y) - scale(low)) / (scale(high) - scale(low))

    picture = Image.new("RGB", SIZE, "white")
    draw = ImageDraw.Draw(picture)
    draw.text((LEFT, 8), title, "black")
    for y in round_log_ticks(low, high) if log else round_ticks(high):
        draw.line([(LEFT, down(y)), (RIGHT, down(y))], "#e4e4e4")
        draw.text((6, down(y) - 6), f"{y:.3g}", "black")
    for x in round_ticks(width):
        draw.text((across(x) - 8, BOTTOM + 8), f"{x:,.7g}", "black")
    for row, (name, (colour, x, y)) in enumerate(lines.items()):
        draw.line(list(zip(across(x), down(y), strict=True)), colour, 2)
        key = TOP + 14 * (row + 1)
        draw.line([(RIGHT - 220, key), (RIGHT - 200, key)], colour, 2)
        draw.text((RIGHT - 194, key - 6), name, "black")
    draw.rectangle((LEFT, TOP, RIGHT, BOTTOM), outline="black")
    return picture


def loss_chart(log: Array, measured: Array) -> Image.Image:
    """From the columns of log.csv and of held_out.csv."""
    parts = np.array_split(log[:2], min(200, log.shape[1]), axis=1)
    middles, means = np.transpose([part.mean(axis=1) for part in parts])
    steps, held_out, train = measured[:, measured[0] > 0]  # untrained, it would flatten the rest
    lines = {}
    for name, colour, x, y in (
        ("the batches, as trained on", LIGHT, middles, means),
        ("training images, at fixed noise", DARK, steps, train),
        ("held-out images, at fixed noise", ORANGE, steps, held_out),
    ):
        if (shown := np.isfinite(y) & (y > 0)).any():
            lines[name] = colour, x[shown], y[shown]
    return chart("loss by step", lines, log=True)


def rate_distortion_chart(rate: Array, distortion: Array) -> Image.Image:
    lines = {"RMSE in grey levels": (DARK, rate, distortion)}
    return chart("distortion by rate (bits/dim)", lines, log=False)
