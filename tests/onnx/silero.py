#!/usr/bin/env python3
"""Compares the pretrained voice detector of the package silero-vad with ONNX Runtime."""

from __future__ import annotations

import importlib.util
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from cases import Feed, check, parser, write_data

RATE, FRAME = 16_000, 576


def babble(frames: int) -> np.ndarray[Any, Any]:
    """Syllables of a gliding tone with two formants, which the detector partly rates as speech."""
    time = np.arange(frames * FRAME) / RATE
    phase = 2 * np.pi * np.cumsum(120 + 30 * np.sin(7 * time)) / RATE
    harmonics = np.arange(1, 30)[:, None]
    formants = [700 + 200 * np.sin(9 * time), 1500 + 500 * np.cos(5 * time)]
    loudness = sum(1 / (1 + ((120 * harmonics - formant) / 150) ** 2) for formant in formants)
    voice = (loudness * np.sin(harmonics * phase)).sum(0) * np.maximum(np.sin(15 * time), 0)
    noise = np.random.default_rng(frames).standard_normal(len(time))
    return np.asarray(0.1 * voice + 0.003 * noise, np.float32).reshape(frames, FRAME)


def state(*shape: int) -> np.ndarray[Any, Any]:
    return np.random.default_rng(0).normal(0, 0.1, shape).astype(np.float32)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--data", type=Path, help="a folder with the models")
    options = arguments.parse_args()
    # Importing the package would need PyTorch.
    package = importlib.util.find_spec("silero_vad")
    if not (data := options.data or package and Path(package.origin or "").with_name("data")):
        sys.exit("install the models with: pip install --no-deps silero-vad")
    hidden, rate = state(1, 1, 128), np.array(RATE)
    feeds: dict[str, list[Feed]] = {
        "sequence": [{"input": babble(n), "h": hidden, "c": -hidden} for n in (1, 60)],
        "op15": [{"input": babble(n), "state": state(2, n, 128), "sr": rate} for n in (1, 12)],
    }
    with tempfile.TemporaryDirectory() as folder:
        cases = [Path(folder, f"silero_vad_16k_{name}") for name in feeds]
        for case, feed in zip(cases, feeds.values(), strict=True):
            case.mkdir()
            shutil.copy(data / f"{case.name}.onnx", case / "model.onnx")
            write_data(case, feed)
        check(options, cases, {"f32": 1e-4, "f16": 3e-2})


if __name__ == "__main__":
    main()
