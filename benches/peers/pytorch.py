#!/usr/bin/env python3
"""Runs one workload file through gpulanes and through PyTorch, and prints both.

Both get random data of one precision, make a new output for each task, and are timed by the wall
clock until the GPU has finished. PyTorch runs at its best: cuDNN benchmarking on, no autograd, and
the faster of both layouts and of the fused and unfused call. Its CUDA graph, which has no launch
cost, is shown beside its eager time.
"""

from __future__ import annotations

import argparse
import json
import math
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

Call = Callable[[], object]
Task = dict[str, Any]

DTYPES = {"f32": torch.float32, "tf32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
ROUND_SECONDS = 0.01
CALLS_PER_GRAPH = 16


def random(shape: list[int], dtype: torch.dtype, terms: int = 1) -> torch.Tensor:
    return ((torch.rand(shape, device="cuda") * 2 - 1) / math.sqrt(max(terms, 1))).to(dtype)


def then_relu(call: Callable[[], torch.Tensor]) -> Call:
    return lambda: call().relu_()


def conv_calls(task: Task, dtype: torch.dtype) -> Iterator[Call]:
    rank = len(task["input"]) - 2
    x = random(task["input"], dtype)
    w = random(task["filter"], dtype, math.prod(task["filter"][1:]))
    bias = random(task["filter"][:1], dtype) if task.get("bias") else None
    neutral = {"stride": 1, "pad": 0, "dilation": 1}
    window = [task.get(key) or [value] * rank for key, value in neutral.items()]
    channels_last = {2: [torch.channels_last], 3: [torch.channels_last_3d]}.get(rank, [])
    for layout in [torch.contiguous_format, *channels_last]:
        operands = [tensor.contiguous(memory_format=layout) for tensor in (x, w)]
        arguments = (*operands, bias, *window, task.get("groups", 1))
        plain = partial(getattr(torch, f"conv{rank}d"), *arguments)
        yield then_relu(plain) if task.get("relu") else plain
        if task.get("relu") and rank > 1:
            yield partial(torch.cudnn_convolution_relu, *arguments)


def rnn_calls(task: Task, dtype: torch.dtype) -> Iterator[Call]:
    cell, hidden, features = task["cell"], task["hidden"], task.get("input") or task["hidden"]
    layers, bidirectional = task.get("layers", 1), task.get("bidirectional", False)
    kinds: dict[str, Any] = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU}
    kind = kinds.get(cell, partial(torch.nn.RNN, nonlinearity=cell))
    module = kind(features, hidden, layers, bidirectional=bidirectional, device="cuda", dtype=dtype)
    module.eval().flatten_parameters()
    x = random([task["steps"], task["batch"], features], dtype)
    zeros = x.new_zeros(layers * (1 + bidirectional), task["batch"], hidden)
    yield partial(module, x, (zeros, zeros) if cell == "lstm" else zeros)


def gemm_calls(task: Task, dtype: torch.dtype) -> Iterator[Call]:
    m, n, k = task["m"], task["n"], task["k"]
    a = random([k, m], dtype).T if task.get("transpose_a") else random([m, k], dtype)
    b = random([n, k], dtype, k).T if task.get("transpose_b") else random([k, n], dtype, k)
    yield partial(torch.mm, a, b)


def microseconds(call: Call, rounds: int) -> float:
    def seconds_each(repeats: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / repeats

    repeats = 1
    for _ in range(4):
        repeats = max(1, int(ROUND_SECONDS / seconds_each(repeats)))
    return statistics.median(seconds_each(repeats) for _ in range(rounds)) * 1e6


def graph_microseconds(call: Call, rounds: int) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(CALLS_PER_GRAPH):
            call()
    return microseconds(graph.replay, rounds) / CALLS_PER_GRAPH


def run_ours(options: argparse.Namespace, flags: str) -> list[dict[str, Any]]:
    """The rows of the last lane count."""
    command = [options.program, "bench", str(options.file), "--json", "--device=cuda"]
    command += [f"--dtype={options.dtype}", f"--rounds={options.rounds}", *shlex.split(flags)]
    try:
        bench = subprocess.run(command, stdout=subprocess.PIPE, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")
    rows: list[dict[str, Any]] = json.loads(bench.stdout)["runs"][-1]["rows"]
    return rows


def print_row(name: str, eager: float, graph: float, ours: list[float]) -> None:
    columns = "".join(f"{each:>12.2f} {eager / each:>6.2f}x" for each in ours)
    note = "  LOSES" if min(ours) > eager else ""
    print(f"{name:<42}{eager:>12.2f}{graph:>10.2f}{columns}{note}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="a workload in JSON Lines")
    parser.add_argument("--program", default="target/release/gpulanes")
    parser.add_argument(
        "--ours",
        action="append",
        metavar="FLAGS",
        help="flags of `gpulanes bench` for one column; the default is --lanes=1 and --lanes=8",
    )
    parser.add_argument("--dtype", choices=DTYPES, default="f16")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--eager-only", action="store_true", help="leave out PyTorch's graphs")
    options = parser.parse_args()
    modes = options.ours or ["--lanes=1", "--lanes=8"]
    runs = [run_ours(options, flags) for flags in modes]

    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = options.dtype == "tf32"
    torch.backends.cuda.matmul.allow_tf32 = options.dtype == "tf32"
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    makers = {"conv": conv_calls, "rnn": rnn_calls, "gemm": gemm_calls}
    lines = options.file.read_text(encoding="utf-8").replace("\ufeff", "").split("\n")

    print(f"PyTorch {torch.__version__}, {options.dtype}: µs a task, and times as fast as eager")
    print(f"{'task':<42}{'eager':>12}{'graph':>10}   {' | '.join(modes)}")
    table = []
    for rows in zip(*runs, strict=True):
        task = json.loads(lines[rows[0]["line"] - 1])
        calls = list(makers[task["op"]](task, DTYPES[options.dtype]))
        eager, graph = min(microseconds(call, options.rounds) for call in calls), math.nan
        if not options.eager_only:
            graph = min(graph_microseconds(call, options.rounds) for call in calls)
        ours = [row["us_per_task"] for row in rows]
        print_row(rows[0]["task"], eager, graph, ours)
        table.append([eager, graph, *ours])
    eager, graph, *ours = map(math.fsum, zip(*table, strict=True))
    print_row("total", eager, graph, ours)


if __name__ == "__main__":
    main()
