"""Draw the README's chart from the first table in docs/performance.md."""

from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
LEFT, UNIT, ROW = 270, 150, 30  # pixels: to the bars, for 1x, and for a row
NAMES = {"`cifar10`": "The paper's network", "`small`": "The default network"}


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{words}</text>'


table = (DOCS / "performance.md").read_text().split("\n| Network")[1].split("\n\n")[0]
rows = [[cell.strip() for cell in line.split("|")[1:]] for line in table.splitlines()[2:]]
bottom = 40 + ROW * len(rows)
shapes = [
    text(10, 22, "Speed as a multiple of diffusers on eager PyTorch, in float32 on two CPU cores")
]
for y, row in zip(range(40, bottom, ROW), rows, strict=True):
    network, _, work, batch, _, _, speed_up, *_ = row
    width = UNIT * float(speed_up.rstrip("x"))
    shapes += [
        text(LEFT - 8, y + 16, f"{NAMES[network]}, {work}, batch {batch}", "end"),
        f'<rect x="{LEFT}" y="{y}" width="{width:.0f}" height="22" fill="#4a7fb5"/>',
        text(LEFT + max(width, UNIT) + 6, y + 16, speed_up),
    ]
shapes += [
    f'<path d="M{LEFT + UNIT} 34V{bottom}" stroke="black" stroke-dasharray="4 3"/>',
    text(LEFT + UNIT, bottom + 14, "PyTorch", "middle"),
]
(DOCS / "images" / "speed.svg").write_text(
    f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{bottom + 24}" '
    'font-family="sans-serif" font-size="12">\n<rect width="100%" height="100%" fill="white"/>\n'
    + "\n".join(shapes)
    + "\n</svg>\n"
)
