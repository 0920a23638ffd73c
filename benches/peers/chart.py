#!/usr/bin/env python3
"""Draws how many times as fast as PyTorch each network is, from the JSON files of `networks.py`."""

from __future__ import annotations

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
from network_results import Results

PANELS = {"latency": "One request", "batch-64": "A batch of 64"}


def draw(results: Results, mode: str, path: Path) -> None:
    figure, panels = plt.subplots(1, len(PANELS), sharey=True, figsize=(8, 4), layout="constrained")
    for panel, (load, title) in zip(panels, PANELS.items(), strict=True):
        rows = [row for row in results.rows if (row.load, row.mode) == (load, mode)]
        # A row that failed keeps its place, with no bar.
        speedups = [row.speedup() or 0 for row in rows]
        bars = panel.barh([row.network for row in rows], speedups, color="#3572a5")
        panel.bar_label(bars, [f"{it:.1f}" if it else "failed" for it in speedups], padding=3)
        panel.axvline(1, color="#d9480f", linestyle="--")
        panel.set_title(title)
        panel.margins(x=0.1, y=0.02)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel("times as fast as PyTorch, which is the dashed line", size="medium")
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="files of networks.py --json")
    parser.add_argument("--output", type=Path, required=True, help="an SVG or PNG file")
    parser.add_argument("--mode", choices=["untuned", "tuned"], default="untuned")
    options = parser.parse_args()
    # Text stays text, and the same results give the same file.
    with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": "gpulanes"}):
        draw(Results.merged(options.results), options.mode, options.output)


if __name__ == "__main__":
    main()
