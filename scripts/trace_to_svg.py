#!/usr/bin/env python3
"""Draws the tasks and arrows of a short gpulanes trace as an SVG picture, on standard output."""

from __future__ import annotations

import argparse
import json
import math
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

Event = dict[str, Any]

WIDTH, LEFT, RIGHT, TOP, ROW, BAR = 880, 64, 16, 34, 44, 22
COLOURS = ["#4c78a8", "#e08a2e", "#54a24b", "#b279a2", "#72b7b2"]


def tick_step(span: float) -> float:
    magnitude = 10.0 ** math.floor(math.log10(span / 5))
    return next(magnitude * factor for factor in (1, 2, 5, 10) if span / (magnitude * factor) <= 10)


def draw(events: list[Event], title: str) -> Iterator[str]:
    tasks = [event for event in events if event["ph"] == "X"]
    if not tasks:
        raise SystemExit("error: the trace has no tasks")
    names = {event.get("tid"): event["args"]["name"] for event in events if event["ph"] == "M"}
    tracks = sorted({task["tid"] for task in tasks})
    ops = sorted({task["name"] for task in tasks})
    start = min(task["ts"] for task in tasks)
    span = max(task["ts"] + task["dur"] - start for task in tasks) or 1.0
    scale, bottom = (WIDTH - LEFT - RIGHT) / span, TOP + ROW * len(tracks)

    def point(event: Event) -> tuple[float, float]:
        return LEFT + (event["ts"] - start) * scale, TOP + ROW * (tracks.index(event["tid"]) + 0.5)

    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 26}" '
        'font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="white"/>'
        '<marker id="tip" viewBox="0 0 6 6" refX="6" refY="3" markerWidth="6" markerHeight="6" '
        'orient="auto"><path d="M0 0L6 3L0 6z" fill="#333"/></marker>'
        f'<text x="{LEFT}" y="20" font-size="13">{escape(title)}</text>'
    )
    step = tick_step(span)
    for tick in range(int(span / step) + 1):
        x = LEFT + tick * step * scale
        yield f'<path d="M{x:.1f} {TOP}V{bottom}" stroke="#ddd"/>'
        yield f'<text x="{x:.1f}" y="{bottom + 16}" text-anchor="middle">{tick * step:g} µs</text>'
    for row, track in enumerate(tracks):
        yield f'<text x="8" y="{TOP + ROW * (row + 0.5) + 4}">{escape(names[track])}</text>'
    for task in tasks:
        (x, y), colour = point(task), COLOURS[ops.index(task["name"]) % len(COLOURS)]
        width = task["dur"] * scale
        yield (
            f'<rect x="{x:.1f}" y="{y - BAR / 2}" width="{width:.1f}" height="{BAR}" rx="2" '
            f'fill="{colour}" stroke="white"/>'
        )
        if width > 8 * len(task["name"]):
            yield (
                f'<text x="{x + width / 2:.1f}" y="{y + 4}" text-anchor="middle" fill="white">'
                f"{escape(task['name'])}</text>"
            )
    tails = {event["id"]: point(event) for event in events if event["ph"] == "s"}
    for head in (event for event in events if event["ph"] == "f"):
        (x0, y0), (x1, y1) = tails[head["id"]], point(head)
        yield (
            f'<path d="M{x0:.1f} {y0}L{x1:.1f} {y1}" stroke="#333" stroke-width="0.7" '
            'marker-end="url(#tip)"/>'
        )
    yield "</svg>"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--title", default="")
    options = parser.parse_args()
    events = json.loads(options.trace.read_text(encoding="utf-8"))["traceEvents"]
    print("\n".join(draw(events, options.title)))


if __name__ == "__main__":
    main()
