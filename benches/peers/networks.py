#!/usr/bin/env python3
"""Times image classifiers at batch 1 in float16, beside torch.compile inside a CUDA graph.

PyTorch runs channels-last, with batch norms folded and cuDNN benchmarking on. A latency is that of one
request that is waited for. For the throughput, PyTorch replays 16 graphs on 16 streams and never waits
in between, while each of our 16 clients waits for its result.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch.fx.experimental.optimization import fuse

sys.path.append(str(Path(__file__).parent / "../../tests/onnx"))
from vision import export, image, lively

IN_FLIGHT, ROUNDS, REPEATS = 16, 7, 100
# What is asked of `gpulanes bench`, and the figure that is taken from its answer.
OURS = {
    "latency": (["--tune=latency"], "latency_us"),
    "throughput": (["--tune=throughput", f"--in-flight={IN_FLIGHT}"], "us_per_run"),
}


def microseconds(body: Callable[[], object], runs: int = 1) -> float:
    def one_round() -> float:
        start = time.perf_counter()
        for _ in range(REPEATS):
            body()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / REPEATS / runs * 1e6

    return statistics.median([one_round() for _ in range(ROUNDS + 1)][1:])


class Replica:
    """A graph with its own stream and buffers, and pinned ones in float32 on the host."""

    def __init__(self, compiled: Any, example: torch.Tensor) -> None:
        self.stream, self.graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        self.on_host, self.staged = example.pin_memory(), example.cuda()
        self.x = self.staged.half().contiguous(memory_format=torch.channels_last)
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            for _ in range(3):
                compiled(self.x)
        with torch.cuda.graph(self.graph, stream=self.stream):
            self.y = compiled(self.x)
        self.result = self.y.cpu().pin_memory()

    def on_device(self) -> None:
        torch.cuda.set_stream(self.stream)
        self.graph.replay()

    def from_host(self) -> None:
        torch.cuda.set_stream(self.stream)
        self.x.copy_(self.staged.copy_(self.on_host, non_blocking=True))
        self.graph.replay()
        self.result.copy_(self.y, non_blocking=True)


def time_pytorch(name: str, folder: Path, all_compiled: Any, turn: Any) -> None:
    torch.set_num_threads(4)
    torch.set_grad_enabled(False)
    model, example = lively(name), image(name)
    export(model, example, folder / f"{name}.onnx")
    compiled = torch.compile(fuse(model).cuda().half().to(memory_format=torch.channels_last))
    # The models compile at the same time. Engines are timed only afterwards, with the GPU to
    # themselves, and on another thread, since each thread keeps its own choices.
    x = example.cuda().half().contiguous(memory_format=torch.channels_last)
    with ThreadPoolExecutor() as pool:
        pool.submit(torch.no_grad()(compiled), x).result()
    torch.cuda.synchronize()
    torch.backends.cudnn.benchmark = True
    all_compiled.wait(600)

    def figures(step: Callable[[Replica], None]) -> dict[str, float]:
        def waited() -> None:
            step(replicas[0])
            replicas[0].stream.synchronize()

        def all_at_once() -> None:
            for replica in replicas:
                step(replica)

        return {"latency": microseconds(waited), "throughput": microseconds(all_at_once, IN_FLIGHT)}

    with turn:
        replicas = [Replica(compiled, example) for _ in range(IN_FLIGHT)]
        both = {"on_device": figures(Replica.on_device), "from_host": figures(Replica.from_host)}
    (folder / f"{name}.json").write_text(json.dumps(both))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["googlenet", "resnet50", "resnet18"])
    parser.add_argument("--program", default="target/release/gpulanes")
    parser.add_argument("--folder", type=Path, help="keeps the exported models")
    options = parser.parse_args()
    # So that no two of the 16 streams share a hardware queue, on either side.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(options.folder or scratch)
        folder.mkdir(exist_ok=True)
        context = multiprocessing.get_context("spawn")
        shared = (folder, context.Barrier(len(options.names)), context.Lock())
        peers = [context.Process(target=time_pytorch, args=(n, *shared)) for n in options.names]
        for peer in peers:
            peer.start()
        for peer in peers:
            peer.join()

        print("µs an image                       PyTorch  gpulanes  times as fast  as one chain")
        for name in options.names:
            theirs = json.loads((folder / f"{name}.json").read_text())
            bench = [options.program, "bench", folder / f"{name}.onnx", "--device=cuda", "--json"]
            bench += ["--dtype=f16", f"--rounds={ROUNDS}"]
            for goal, (flags, key) in OURS.items():
                answers = [
                    subprocess.check_output([*bench, *flags, *more], stderr=subprocess.DEVNULL)
                    for more in ([], ["--single-chain"])
                ]
                for route, figures in theirs.items():
                    ours, chain = (json.loads(it)["runs"][0][route][key] for it in answers)
                    row = f"{name:10} {goal:10} {route:9} {figures[goal]:9.1f} {ours:9.1f}"
                    print(f"{row} {figures[goal] / ours:14.2f} {chain:13.1f}", flush=True)


if __name__ == "__main__":
    main()
