#!/usr/bin/env python3
"""Times the Python package against the same calls from Rust, and watches its memory.

Both sides compute in float16, with float16 inputs in ordinary host memory, and take turns.
"""

from __future__ import annotations

import argparse
import asyncio
import resource
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import gpulanes
import numpy as np
from numpy.typing import NDArray
from tiny import write_tiny

CLIENTS = 128
ROUND_SECONDS = 0.3


def feed_for(model: gpulanes.Model, seed: int) -> dict[str, NDArray[Any]]:
    port = model.inputs[0]
    shape = [it if isinstance(it, int) else 1 for it in port.shape or []]
    return {port.name: np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float16)}


def session_round(session: gpulanes.InferenceSession) -> float:
    feed, calls, start = feed_for(session.gpulanes_model, 0), 0, time.perf_counter()
    while time.perf_counter() < start + ROUND_SECONDS:
        for _ in range(100):
            session.run(None, feed)
        calls += 100
    return (time.perf_counter() - start) / calls * 1e6


async def asyncio_round(model: gpulanes.Model, feeds: list[dict[str, NDArray[Any]]]) -> float:
    start = time.perf_counter()

    async def client(feed: dict[str, NDArray[Any]]) -> int:
        calls = 0
        while not calls or time.perf_counter() < start + ROUND_SECONDS:
            await model.submit(feed)
            calls += 1
        return calls

    calls = sum(await asyncio.gather(*map(client, feeds)))
    return (time.perf_counter() - start) / calls * 1e6


def compare(
    options: argparse.Namespace,
    path: Path,
    clients: int,
    model: gpulanes.Model,
    one_round: Callable[[], float],
) -> None:
    for _ in range(5):
        one_round()
        while model.stats()["pending_graphs"]:
            time.sleep(0.01)
    command = [options.baseline, "calls", path, f"--clients={clients}", "--lanes=4"]
    ours, theirs = [], []
    for _ in range(options.turns):
        ours.append(median(one_round() for _ in range(5)))
        theirs.append(float(subprocess.check_output([*command, f"--device={options.device}"])))
    python, rust = median(ours), median(theirs)
    print(
        f"{clients} client(s): Python {python:.2f} µs a request, Rust {rust:.2f}; "
        f"{python - rust:.2f} µs more, {rust / python:.0%} of the throughput"
    )


def watch_memory(session: gpulanes.InferenceSession, device: str, calls: int) -> None:
    """Nine calls in ten are the session's, and the others go through futures and tensors."""
    model, runtime = session.gpulanes_model, gpulanes.shared_runtime(device)
    feed, resident, reserved = feed_for(model, 0), [], []

    async def tenth() -> None:
        for _ in range(calls // 200):
            for _ in range(18):
                session.run(None, feed)
            await model.submit(feed)
            await model.run_on_device(feed)[0].read()

    for _ in range(10):
        asyncio.run(tenth())
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        resident.append(round(pages * resource.getpagesize() / 2**20, 1))
        reserved.append(runtime.stats()["reserved_bytes"] >> 20)
    print(f"MiB after each tenth of {calls:,} calls: resident {resident}, in the pool {reserved}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", help="the executable of `cargo bench --bench models`")
    parser.add_argument("network", type=Path, help="a model with one input, such as ResNet-50")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--calls", type=int, default=1_000_000)
    options = parser.parse_args()
    gpulanes.onnxruntime.install(options.device, "float16")
    with tempfile.TemporaryDirectory() as scratch:
        tiny = write_tiny(Path(scratch, "tiny.onnx"))
        session = gpulanes.InferenceSession(tiny)
        compare(options, tiny, 1, session.gpulanes_model, lambda: session_round(session))
    model = gpulanes.InferenceSession(options.network).gpulanes_model
    feeds = [feed_for(model, seed) for seed in range(CLIENTS)]
    compare(
        options, options.network, CLIENTS, model, lambda: asyncio.run(asyncio_round(model, feeds))
    )
    watch_memory(session, options.device, options.calls)


if __name__ == "__main__":
    main()
