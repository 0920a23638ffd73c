"""Writes the pretrained models that the benchmarks time, for `gpu-pack --pretrained`.

Each gets a folder with `model.onnx`, and a file `INPUT.npy` for each input that is timed.
It needs `tests/onnx` on the import path.
"""

from __future__ import annotations

import shutil
import sys
from pathlib import Path

import numpy as np
from cases import Feed
from pretrained import CASES, from_package, normal


def write(folder: Path, model: Path, feed: Feed) -> None:
    folder.mkdir(parents=True)
    shutil.copyfile(model, folder / "model.onnx")
    for name, array in feed.items():
        np.save(folder / f"{name}.npy", array)


def main(folder: Path) -> None:
    for name in ["minilm", "piper"]:
        model = CASES[name].find()
        write(folder / name, model, next(iter(CASES[name].feeds(model))))
    write(folder / "recogniser", CASES["pp_ocr"].find(), {"x": normal(0, 1, 3, 48, 320)})
    write(folder / "silero", from_package("silero_vad", "data/silero_vad_16k_op15.onnx"), {})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
