#!/usr/bin/env python3
"""Writes a model of two element-wise nodes, whose time is almost all that of the call around it."""

from __future__ import annotations

import argparse
from pathlib import Path

import onnx

TINY = """
<ir_version: 8, opset_import: ["" : 17]>
tiny (float[n, 16] x) => (float[n, 16] y) { t = Tanh(x) y = Mul(t, x) }
"""


def write_tiny(path: Path) -> Path:
    onnx.save(onnx.parser.parse_model(TINY), path)
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    write_tiny(parser.parse_args().file)
