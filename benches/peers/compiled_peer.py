"""The process that times one network at one batch size in PyTorch, for `peer_process.py`.

It compiles while other processes do the same, says that it is ready, and then answers requests.
Only during a request does it have the GPU to itself.
"""

from __future__ import annotations

import argparse
import math
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import torch
from architectures import build
from torch.fx.experimental.optimization import fuse

Network = Callable[[torch.Tensor], torch.Tensor]

# As long as a round of `gpulanes bench`.
ROUND_SECONDS = 0.05


def in_best_layout(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


class Replica:
    """A CUDA graph with its own stream and buffers, and pinned buffers on the host."""

    def __init__(self, network: Network, batch: torch.Tensor, from_host: bool) -> None:
        self.stream, self.graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        self.staged = batch.cuda()
        self.x = in_best_layout(self.staged.half())
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            for _ in range(3):
                network(self.x)
        with torch.cuda.graph(self.graph, stream=self.stream):
            self.y = network(self.x)
        self.pinned = (batch.pin_memory(), self.y.cpu().pin_memory()) if from_host else None

    def enqueue(self) -> None:
        """Starts one request on the current stream."""
        if self.pinned:
            self.x.copy_(self.staged.copy_(self.pinned[0], non_blocking=True))
        self.graph.replay()
        if self.pinned:
            self.pinned[1].copy_(self.y, non_blocking=True)


def microseconds(replicas: list[Replica], rounds: int) -> float:
    """The time for a request. One replica waits for each result, and several never wait."""
    first = replicas[0]

    def one_at_a_time() -> None:
        first.enqueue()
        first.stream.synchronize()

    def all_at_once() -> None:
        for replica in replicas:
            torch.cuda.set_stream(replica.stream)
            replica.enqueue()

    step = one_at_a_time if len(replicas) == 1 else all_at_once

    def seconds_each(repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / repeats

    with torch.cuda.stream(first.stream):
        repeats = 1
        for _ in range(3):
            repeats = math.ceil(ROUND_SECONDS / seconds_each(repeats))
        return statistics.median(seconds_each(repeats) for _ in range(rounds)) / len(replicas) * 1e6


def prepare(name: str, size: int) -> tuple[dict[str, Network], torch.Tensor]:
    """Returns the network in compiled and in eager form, and a batch of float32 on the host."""
    model, items = build(name)
    batch = items[torch.arange(size) % len(items)]
    if any(isinstance(layer, torch.nn.BatchNorm2d) for layer in model.modules()):
        model = fuse(model)
    model = model.cuda().half().to(memory_format=torch.channels_last)
    compiled = torch.compile(model, dynamic=False)
    # cuDNN's engines must be timed later, when the GPU is free. PyTorch keeps the engines that a
    # thread has chosen for that thread, so this first call is made on another one.
    with ThreadPoolExecutor() as pool:
        pool.submit(torch.no_grad()(compiled), in_best_layout(batch.cuda().half())).result()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.backends.cudnn.benchmark = True
    return {"compiled": compiled, "eager": model}, batch


def answer(
    forms: dict[str, Network], batch: torch.Tensor, in_flight: int, from_host: bool, rounds: int
) -> dict[str, Any]:
    results = []
    for form, network in forms.items():
        replicas = [Replica(network, batch, from_host) for _ in range(in_flight)]
        each = microseconds(replicas, rounds)
        results.append({"form": form, "us": each, "output": replicas[0].y.float().cpu().numpy()})
    return min(results, key=lambda result: result["us"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("batch", type=int)
    parser.add_argument("socket", type=int, help="an inherited file descriptor")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)

    parent = Connection(options.socket)
    forms, batch = prepare(options.name, options.batch)
    parent.send(str(torch.__version__))
    while True:
        try:
            request = parent.recv()
        except EOFError:
            return
        parent.send(answer(forms, batch, **request))


if __name__ == "__main__":
    main()
