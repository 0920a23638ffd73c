#!/usr/bin/env python3
"""Trains the `train` example's model in PyTorch too, from the same weights and on the same batches.

It compares the first losses without dropout, and on a GPU the time of a step. PyTorch runs in strict
float32 as the example does, with cuDNN benchmarking, fused Adam, and uploads from pinned memory.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

TOLERANCE = 2e-3
ROUNDS, STEPS_PER_ROUND = 5, 60


class Trainer:
    def __init__(self, export: dict[str, Any], dropout: float, device: str) -> None:
        on_gpu = device == "cuda"
        dtype = torch.float32 if on_gpu else torch.float64
        blocks = []
        for inputs, outputs, window in [(1, 16, (2, 2)), (16, 32, (2, 1))]:
            blocks += [
                nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
                nn.BatchNorm2d(outputs),
            ]
            blocks += [nn.ReLU(inplace=True), nn.MaxPool2d(window)]
        lstm = nn.LSTM(128, 64, 2, dropout=dropout, bidirectional=True)
        head = nn.Sequential(nn.Dropout(dropout), nn.Linear(128, 9))
        self.layers = nn.ModuleList([nn.Sequential(*blocks), lstm, head]).to(device, dtype)
        parameters = list(self.layers.parameters())
        pieces = torch.tensor(export["weights"]).split([each.numel() for each in parameters])
        for parameter, piece in zip(parameters, pieces, strict=True):
            parameter.data.copy_(piece.view_as(parameter))

        self.batches = [
            torch.tensor(export["images"]).to(dtype).view(-1, 32, 1, 16, 32),
            torch.tensor(export["labels"]),
            torch.tensor(export["rates"]).to(dtype),
        ]
        if on_gpu:
            self.batches = [tensor.pin_memory() for tensor in self.batches]
        self.inputs = [tensor[0].to(device, copy=True) for tensor in self.batches]
        self.adam = torch.optim.Adam(parameters, self.inputs[2], fused=on_gpu, capturable=on_gpu)

    def upload(self, step: int) -> None:
        for target, source in zip(self.inputs, self.batches, strict=True):
            target.copy_(source[step % len(source)], non_blocking=True)

    def step(self) -> torch.Tensor:
        blocks, lstm, head = self.layers
        states, _ = lstm(blocks(self.inputs[0]).permute(3, 0, 1, 2).flatten(2))
        loss = nn.functional.cross_entropy(head(states.mean(0)), self.inputs[1])
        self.adam.zero_grad()
        loss.backward()
        self.adam.step()
        return loss.detach()

    def microseconds(self, step: Callable[[], object]) -> float:
        def one_round() -> float:
            start = time.perf_counter()
            for index in range(STEPS_PER_ROUND):
                self.upload(index)
                step()
            torch.cuda.synchronize()
            return (time.perf_counter() - start) / STEPS_PER_ROUND * 1e6

        one_round()
        return statistics.median(one_round() for _ in range(ROUNDS))


def compare_speed(export: dict[str, Any]) -> None:
    trainer, graph = Trainer(export, export["dropout"], "cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        theirs = {"eager": trainer.microseconds(trainer.step)}
    with torch.cuda.graph(graph):
        trainer.step()
    theirs["graph"] = trainer.microseconds(graph.replay)
    for mode, each in theirs.items():
        ours = export["us_per_step"][mode]
        print(f"{mode}: PyTorch {each:.0f} µs a step, gpulanes {ours:.0f}: {each / ours:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="target/release/examples/train")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--save-losses", type=Path, help="write PyTorch's losses as JSON")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "export.json")
        command = [options.program, f"--device={options.device}", "--tune", f"--export={path}"]
        try:
            subprocess.run(command, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            sys.exit(f"error: {error}")
        export = json.loads(path.read_text(encoding="utf-8"))

    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    trainer, losses = Trainer(export, 0.0, options.device), []
    for step in range(len(export["losses"])):
        trainer.upload(step)
        losses.append(trainer.step().item())
    if options.save_losses:
        options.save_losses.write_text(json.dumps([round(loss, 7) for loss in losses]) + "\n")
    gap = max(abs(ours - theirs) for ours, theirs in zip(export["losses"], losses, strict=True))
    print(f"PyTorch {torch.__version__}: the first {len(losses)} losses differ by {gap:.1e}")
    if options.device == "cuda":
        compare_speed(export)
    if not gap <= TOLERANCE:
        sys.exit(f"error: the losses may differ by {TOLERANCE}")


if __name__ == "__main__":
    main()
