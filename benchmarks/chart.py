"""Draw the charts of speed and of quality from the tables in docs/."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import numpy as np
from PIL import Image

from ddpm_np.io.figures import DARK, ORANGE, chart

DOCS = Path(__file__).parent.parent / "docs"
LEFT, UNIT, ROW = 270, 150, 30  # pixels: to the bars, for 1x, and for a row
NAMES = {"`cifar10`": "The paper's network", "`small`": "The default network"}
COLOURS = {"diffusers": "#999999", "0.2.0": "#222222", "Adam": DARK, "Muon": ORANGE}


def table(page: str, first_column: str) -> list[dict[str, str]]:
    body = (DOCS / page).read_text().split(f"\n| {first_column} |")[1].split("\n\n")[0]
    lines = f"{first_column} |{body}".splitlines()
    names, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return [dict(zip(names, row, strict=True)) for row in rows]


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{words}</text>'


def draw_speed() -> None:
    rows = table("performance.md", "Network")
    bottom = 40 + ROW * len(rows)
    title = "Speed as a multiple of diffusers on eager PyTorch, in float32 on two CPU cores"
    shapes = [text(10, 22, title)]
    for y, row in zip(range(40, bottom, ROW), rows, strict=True):
        width = UNIT * float(row["Speed-up"].rstrip("x"))
        case = f"{NAMES[row['Network']]}, {row['Work']}, batch {row['Batch']}"
        shapes += [
            text(LEFT - 8, y + 16, case, "end"),
            f'<rect x="{LEFT}" y="{y}" width="{width:.0f}" height="22" fill="#4a7fb5"/>',
            text(LEFT + max(width, UNIT) + 6, y + 16, row["Speed-up"]),
        ]
    shapes += [
        f'<path d="M{LEFT + UNIT} 34V{bottom}" stroke="black" stroke-dasharray="4 3"/>',
        text(LEFT + UNIT, bottom + 14, "PyTorch", "middle"),
    ]
    (DOCS / "images" / "speed.svg").write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{bottom + 24}" '
        'font-family="sans-serif" font-size="12">\n'
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(shapes) + "\n</svg>\n"
    )


def draw_quality() -> None:
    rows, panels = table("quality.md", "Trainer"), []

    def column(trainer: str, name: str) -> np.ndarray:
        """Of several seeds, their mean."""
        cells = [row[name].split(", ") for row in rows if row["Trainer"] == trainer]
        return np.array([np.array(cell, float).mean() for cell in cells])

    for name, title in (("Error", "held-out error"), ("ResNet", "ResNet distance")):
        lines = [(who, c, column(who, "Minutes"), column(who, name)) for who, c in COLOURS.items()]
        panels.append(np.asarray(chart(f"{title} by minutes on two cores; lower is better", lines)))
    Image.fromarray(np.vstack(panels)).save(DOCS / "images" / "quality.png")


if __name__ == "__main__":
    draw_speed()
    draw_quality()
