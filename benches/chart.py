"""Draws the speed-ups as an SVG: a bar from 1× for each line, on a logarithmic axis."""

import math
from collections.abc import Sequence
from html import escape

from comparison import Headline
from rounding import format_speedups

WIDTH = 990
AXIS_LEFT = 345
AXIS_RIGHT = 725
TOP = 58
LINE_HEIGHT = 34

# The chart brings its own background, so it stays readable on a dark page.
STYLE = """
text { font-family: system-ui, sans-serif; font-size: 13px; fill: #1f2328 }
.background { fill: #fff } .faint { font-size: 11px; fill: #59636e }
.grid { stroke: #d8dee4 } .parity { stroke: #1f2328; stroke-width: 1.5 }
.win { fill: #0969da } .loss { fill: #bc4c00 } .bar { opacity: 0.3 }
"""


def text(x: float, y: float, label: str, kind: str = "", anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y}" class="{kind}" text-anchor="{anchor}">{escape(label)}</text>'


def draw(lines: Sequence[Headline]) -> str:
    speedups = [speedup for line in lines for speedup in line.speedups]
    low = min([0.5, *speedups]) / 1.15
    high = max([2, *speedups]) * 1.15
    bottom = TOP + LINE_HEIGHT * len(lines)

    def x(speedup: float) -> float:
        share = math.log(speedup / low) / math.log(high / low)
        return round(AXIS_LEFT + share * (AXIS_RIGHT - AXIS_LEFT), 1)

    def side(speedup: float) -> str:
        return "win" if speedup >= 1 else "loss"

    title = "rowferry's speed relative to each peer"
    shapes = [
        text(16, 24, title),
        text(16, 40, "A dot is one measured case. The axis is logarithmic.", "faint"),
        text(x(1) - 8, 24, "← slower", "loss", "end"),
        text(x(1) + 8, 24, "faster →", "win"),
    ]
    for tick in (step * 10.0**power for power in range(-3, 4) for step in (1, 2, 5)):
        if low <= tick <= high:
            kind = "parity" if tick == 1 else "grid"
            shapes.append(f'<path d="M{x(tick)} {TOP - 4}V{bottom}" class="{kind}"/>')
            for y in [TOP - 10, bottom + 14]:
                shapes.append(text(x(tick), y, f"{tick:g}×", "faint", "middle"))
    for index, line in enumerate(lines):
        y = TOP + LINE_HEIGHT * index + LINE_HEIGHT // 2
        shapes.append(text(16, y - 1, line.task))
        shapes.append(text(16, y + 12, f"against {line.against}", "faint"))
        worst = min(line.speedups)
        best = max(line.speedups)
        for end in sorted({min(worst, 1), max(best, 1)} - {1}):
            bar = f"M{x(1)} {y - 7}H{x(end)}v14H{x(1)}z"
            shapes.append(f'<path d="{bar}" class="bar {side(end)}"/>')
        for speedup in line.speedups:
            shapes.append(f'<circle cx="{x(speedup)}" cy="{y}" r="3.5" class="{side(speedup)}"/>')
        shapes.append(text(AXIS_RIGHT + 6, y + 4, format_speedups(line.speedups), side(worst)))
    size = f'width="{WIDTH}" height="{bottom + 26}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {WIDTH} {bottom + 26}">',
            f"<title>{title}</title><style>{STYLE}</style>",
            f'<rect {size} rx="6" class="background"/>',
            *shapes,
            "</svg>\n",
        ]
    )
