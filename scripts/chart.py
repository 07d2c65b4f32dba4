#!/usr/bin/env python3
"""Draw one column of compare.py's saved figures as an SVG bar chart.

chart.py docs/h100.json Decode > docs/h100.svg
"""

import argparse
import json
from html import escape
from pathlib import Path

WIDTH, LABELS, LONGEST_BAR, ROW, BAR, TOP = 760, 200, 440, 46, 16, 44
# These read well on both light and dark pages.
COLOURS = {"llama.cpp": "#9aa4b2", "volano": "#e8590c"}
INK = "#7d8590"


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def bar(x: float, y: float, length: float, engine: str) -> str:
    size = f'width="{length:.1f}" height="{BAR}"'
    return f'<rect x="{x}" y="{y}" {size} rx="2" fill="{COLOURS[engine]}"/>'


def draw(title: str, models: dict[str, dict[str, float]]) -> str:
    fastest = max(max(speeds.values()) for speeds in models.values())
    shapes = [text(LABELS, 23, f"{title}, tokens a second", 'font-weight="bold"')]
    for index, engine in enumerate(COLOURS):
        x = WIDTH - 230 + 110 * index
        shapes += [bar(x, 10, BAR, engine), text(x + BAR + 6, 23, engine)]
    for row, (model, speeds) in enumerate(models.items()):
        top = TOP + row * ROW
        shapes.append(text(LABELS - 10, top + BAR + 5, model, 'text-anchor="end"'))
        for index, engine in enumerate(COLOURS):
            y, length = top + index * (BAR + 2), LONGEST_BAR * speeds[engine] / fastest
            ratio = f" ({speeds[engine] / speeds['llama.cpp']:.1f}x)" if index else ""
            label = f"{speeds[engine]:,.0f}{ratio}"
            shapes += [bar(LABELS, y, length, engine), text(LABELS + length + 6, y + 13, label)]
    frame = f'viewBox="0 0 {WIDTH} {TOP + len(models) * ROW}" fill="{INK}"'
    font = 'font-family="sans-serif" font-size="13"'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" {frame} {font}>', *shapes, "</svg>"]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path, help="what compare.py --save wrote")
    parser.add_argument("column", help="such as Decode")
    options = parser.parse_args()
    table = json.loads(options.figures.read_text())
    print(draw(options.column, {model: row[options.column] for model, row in table.items()}))


if __name__ == "__main__":
    main()
