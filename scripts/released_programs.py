"""Runs the last release's program and examples on the CPU device, for `check_compatibility.py`."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
from onnx import TensorProto, helper, numpy_helper, save

TIMEOUT_SECONDS = 600
# The `timeline` example has no flag for its device, so any GPU is hidden.
VARIABLES = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
WORKLOAD = [
    {"op": "conv", "input": [1, 8, 9, 9], "filter": [4, 8, 3, 3], "bias": True, "relu": True},
    {"op": "rnn", "cell": "lstm", "hidden": 16, "batch": 2, "steps": 5},
    {"op": "gemm", "m": 5, "n": 7, "k": 32},
]
# The model subtracts from each element twice its right neighbour, and applies a ReLU.
SIGNAL, EXPECTED = [5.0, 1.0, 3.0, -2.0], [3.0, 0.0, 7.0]


def expect(what: str, found: object, expected: object) -> None:
    if found != expected:
        sys.exit(f"error: {what} is {found} instead of {expected}")


def run(*command: str | Path) -> None:
    print("+", *command, flush=True)
    subprocess.run(command, env=VARIABLES, timeout=TIMEOUT_SECONDS, check=True)


def write_model(folder: Path) -> Path:
    graph = helper.make_graph(
        [helper.make_node("Conv", ["x", "w"], ["sums"]), helper.make_node("Relu", ["sums"], ["y"])],
        "differences",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, 1, len(SIGNAL)])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [1, 1, len(EXPECTED)])],
        [numpy_helper.from_array(np.array([[[1, -2]]], np.float32), "w")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
    save(model, folder / "model.onnx")
    return folder / "model.onnx"


def command_line(program: Path, folder: Path) -> None:
    model, workload, signal = write_model(folder), folder / "workload.jsonl", folder / "x.npy"
    workload.write_text("\n".join(map(json.dumps, WORKLOAD)), encoding="utf-8")
    np.save(signal, np.array([[SIGNAL]], np.float32))
    run(program, "doctor", "--device=cpu")
    bench: list[str | Path] = [program, "bench", "--device=cpu", "--rounds=1", "--check"]
    run(*bench, workload, f"--trace={folder}/trace.json")
    run(*bench, workload, "--graph", "--tune=latency", f"--tuning-cache={folder}/tuning.json")
    run(*bench, model, "--dtype=f16", "--in-flight=2", "--json")
    run(program, "run", model, "--device=cpu", f"--input=x={signal}", f"--output={folder}")
    expect("the output of `run`", np.load(folder / "0.npy").tolist(), [[EXPECTED]])


def serve(program: Path, folder: Path) -> None:
    command: list[str | Path] = [
        program,
        write_model(folder),
        "--device=cpu",
        "--listen=127.0.0.1:0",
    ]
    print("+", *command, flush=True)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=VARIABLES) as server:
        watchdog = threading.Timer(TIMEOUT_SECONDS, server.kill)
        watchdog.start()
        try:
            words = server.stdout.readline().split() if server.stdout else []
            expect("the server's greeting", words[:2], ["serving", "on"])
            connection = HTTPConnection(urlsplit(words[2]).netloc)
            connection.request("GET", "/health")
            health = connection.getresponse()
            expect(f"the status of /health ({health.read()!r})", health.status, 200)
            body = json.dumps({"x": {"shape": [1, 1, len(SIGNAL)], "data": SIGNAL}})
            connection.request("POST", "/run", body, {"content-type": "application/json"})
            output = {"y": {"shape": [1, 1, len(EXPECTED)], "data": EXPECTED}}
            expect("the answer of /run", json.load(connection.getresponse()), output)
            connection.close()
            server.terminate()
            expect("the server's exit status", server.wait(), 0)
        finally:
            watchdog.cancel()
            server.kill()


# `train` and `dataflow` check their own results, and fail if those are wrong.
USES: dict[str, Callable[[Path, Path], None]] = {
    "gpulanes": command_line,
    "serve": serve,
    "dataflow": lambda program, _: run(program, "--device=cpu"),
    "timeline": lambda program, folder: run(program, folder / "trace.json", folder / "graph.dot"),
    "train": lambda program, _: run(program, "--device=cpu"),
}


def run_programs(programs: dict[str, Path]) -> None:
    expect("the list of the release's programs", sorted(programs), sorted(USES))
    for name, use in USES.items():
        with tempfile.TemporaryDirectory() as folder:
            use(programs[name], Path(folder))
