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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="a workload in JSON Lines")
    parser.add_argument("--program", default="target/release/gpulanes")
    parser.add_argument("--lanes", default="1,8")
    parser.add_argument("--dtype", choices=DTYPES, default="f16")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()

    command = [options.program, "bench", str(options.file), "--json", "--device=cuda"]
    command += [f"--{name}={getattr(options, name)}" for name in ("lanes", "dtype", "rounds")]
    try:
        bench = subprocess.run(command, stdout=subprocess.PIPE, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")
    runs = json.loads(bench.stdout)["runs"]

    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = options.dtype == "tf32"
    torch.backends.cuda.matmul.allow_tf32 = options.dtype == "tf32"
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    makers = {"conv": conv_calls, "rnn": rnn_calls, "gemm": gemm_calls}
    lines = options.file.read_text(encoding="utf-8").replace("\ufeff", "").split("\n")

    print(f"PyTorch {torch.__version__}, {options.dtype}: µs a task, and times as fast as eager")
    lanes = "".join(f"{run['lanes']:>11} lane(s)" for run in runs)
    print(f"{'task':<42}{'eager':>10}{'graph':>10}{lanes}")
    for index, row in enumerate(runs[0]["rows"]):
        task = json.loads(lines[row["line"] - 1])
        calls = list(makers[task["op"]](task, DTYPES[options.dtype]))
        eager = min(microseconds(call, options.rounds) for call in calls)
        graph = min(graph_microseconds(call, options.rounds) for call in calls)
        times = [run["rows"][index]["us_per_task"] for run in runs]
        ours = "".join(f"{each:>11.2f} {eager / each:>6.2f}x" for each in times)
        print(f"{row['task']:<42}{eager:>10.2f}{graph:>10.2f}{ours}", flush=True)


if __name__ == "__main__":
    main()
