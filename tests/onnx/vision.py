#!/usr/bin/env python3
"""Compares image classifiers, as torch.onnx.export writes them, with ONNX Runtime.

It needs torchvision, onnxscript and timm, and fetches timm/resnet18.a1_in1k from Hugging Face.
"""

from __future__ import annotations

import multiprocessing
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
import torchvision
from cases import check, parser, write_data
from torch import nn

PRETRAINED = "resnet18.a1_in1k"
NAMES = ["googlenet", "inception_v3", "resnet18", "resnet50", "squeezenet1_1", "mobilenet_v2"]


def image(name: str, batch: int = 1) -> torch.Tensor:
    side = 299 if name == "inception_v3" else 224
    return torch.randn(batch, 3, side, side)


def lively(name: str) -> Any:
    """A torchvision model whose random weights keep activations from vanishing or exploding."""
    torch.manual_seed(0)
    has_extra_heads = name in ("googlenet", "inception_v3")
    settings = {"aux_logits": False, "init_weights": False} if has_extra_heads else {}
    model = torchvision.models.get_model(name, **settings)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
        elif isinstance(layer, nn.BatchNorm2d):
            nn.init.uniform_(layer.weight, 0.5, 1.0)
            nn.init.uniform_(layer.bias, 0.0, 1.0)
            layer.momentum = 1.0
    with torch.no_grad():
        model.train()(image(name, 2))
    return model.eval()


def export(model: Any, example: torch.Tensor, path: Path, dynamo: bool = True) -> None:
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (example,), path, input_names=["x"], dynamo=dynamo, verbose=False)


def write_case(folder: Path, name: str, dynamo: bool, weights: Path | None) -> None:
    torch.set_num_threads(2)
    if name == PRETRAINED:
        import timm

        overlay = {"file": weights} if weights else None
        model = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay).eval()
    else:
        model = lively(name)
    folder.mkdir(parents=True)
    export(model, image(name), folder / "model.onnx", dynamo)
    write_data(folder, [{"x": image(name).numpy()}])


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("names", nargs="*", default=[*NAMES, PRETRAINED])
    arguments.add_argument("--folder", type=Path, help="keeps the cases, and reuses them")
    arguments.add_argument("--weights", type=Path, help="a local copy of the pretrained ones")
    arguments.add_argument("--torchscript", action="store_true", help="use the older exporter")
    options = arguments.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        cases = [Path(options.folder or scratch, name) for name in options.names]
        missing = [case for case in cases if not case.exists()]
        jobs = [(case, case.name, not options.torchscript, options.weights) for case in missing]
        with multiprocessing.get_context("fork").Pool(options.jobs) as pool:
            pool.starmap(write_case, jobs, 1)
        check(options, cases, {"f32": 1e-4, "f16": 2e-2})


if __name__ == "__main__":
    main()
