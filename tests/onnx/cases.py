"""Writes test cases with ONNX Runtime's results, and runs cases through the `onnx-cases` program."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

Feed = Mapping[str, np.ndarray[Any, Any]]
RECURRENT = {"LSTM", "GRU", "RNN"}


@dataclass
class Result:
    case: str
    status: str
    detail: Any


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--runner", help="the onnx-cases program [default: built by cargo]")
    made.add_argument("--device", default="cpu", help="simulated, cpu, cuda or cuda:N")
    made.add_argument("--jobs", type=int, default=1, help="processes at once")
    made.add_argument("--alone", action="store_true", help="do not run each case in batches too")
    return made


@contextmanager
def new_case(folder: Path) -> Iterator[Path]:
    """Yields a folder that gets the given name once it is complete, so later runs can reuse it."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        unfinished = Path(scratch, folder.name)
        unfinished.mkdir()
        yield unfinished
        unfinished.rename(folder)


def open_session(model: Path | bytes, threads: int = 2) -> Any:
    """Loads a model into ONNX Runtime, which then runs each node as it is written."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def write_data(folder: Path, feeds: Iterable[Feed], threads: int = 2) -> None:
    """Writes each set of inputs, with ONNX Runtime's outputs, beside the folder's model.onnx."""
    session = open_session(folder / "model.onnx", threads)
    for number, feed in enumerate(feeds):
        inputs = [feed[port.name] for port in session.get_inputs()]
        write_set(folder / f"test_data_set_{number}", inputs, session.run(None, dict(feed)))


def is_close(found: Sequence[Any], expected: Sequence[Any], tolerance: float) -> bool:
    """Compares outputs as `onnx-cases` does: floats relative to each output's largest magnitude."""
    for one, other in zip(found, expected, strict=True):
        if (one.dtype, one.shape) != (other.dtype, other.shape):
            return False
        if one.dtype.kind == "f":
            allowed = tolerance * float(np.abs(other[np.isfinite(other)]).max(initial=0))
            if not np.allclose(one, other, rtol=0, atol=allowed, equal_nan=True):
                return False
        elif not np.array_equal(one, other):
            return False
    return True


def write_set(folder: Path, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    folder.mkdir()
    for role, arrays in [("input", inputs), ("output", outputs)]:
        for index, array in enumerate(arrays):
            onnx.save_tensor(numpy_helper.from_array(array), folder / f"{role}_{index}.pb")


def nodes_of(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The graph's nodes, including those of its subgraphs."""
    branches = [each.g for node in graph.node for each in node.attribute if each.HasField("g")]
    return [*graph.node, *(node for branch in branches for node in nodes_of(branch))]


def command(options: argparse.Namespace) -> list[str]:
    cargo = [
        "cargo",
        "run",
        "--quiet",
        "--locked",
        "--package",
        "gpulanes-tests",
        "--bin",
        "onnx-cases",
        "--",
    ]
    return [*([options.runner] if options.runner else cargo), "--device", options.device]


def run(options: argparse.Namespace, cases: Sequence[Path], *flags: str) -> list[Result]:
    """Runs the cases. Recurrent ones share a process, so no two persistent kernels overlap."""
    shards: list[list[Path]] = [[] for _ in range(options.jobs)]
    for index, case in enumerate(cases):
        graph = onnx.load(case / "model.onnx", load_external_data=False).graph
        is_recurrent = any(node.op_type in RECURRENT for node in nodes_of(graph))
        shards[0 if is_recurrent else index % options.jobs].append(case)
    start = [*command(options), *flags, *["--alone"] * options.alone]

    def run_shard(shard: list[Path]) -> str:
        return subprocess.check_output([*start, *shard], text=True)

    with ThreadPoolExecutor(options.jobs) as pool:
        lines = "".join(pool.map(run_shard, filter(None, shards))).splitlines()
    results = [Result(**json.loads(line)) for line in lines]
    assert len(results) == len(cases) > 0
    return results


def all_pass(
    options: argparse.Namespace, cases: Sequence[Path], tolerances: Mapping[str, float]
) -> bool:
    """Runs the cases in each dtype, and prints the errors."""
    has_failed = False
    for dtype, tolerance in tolerances.items():
        results = run(options, cases, "--dtype", dtype, "--tolerance", str(tolerance))
        passed = {Path(each.case).name: each.detail for each in results if each.status == "passed"}
        worst = sorted(passed.items(), key=lambda entry: -entry[1])[:8]
        errors = ", ".join(f"{name} {error:.0e}" for name, error in worst)
        print(
            f"{dtype} on {options.device}: {len(passed)} of {len(results)} pass; errors: {errors}"
        )
        for each in results:
            if each.status != "passed":
                has_failed = True
                print(f"  {Path(each.case).name} {each.status}: {each.detail}")
    return not has_failed


def check(
    options: argparse.Namespace, cases: Sequence[Path], tolerances: Mapping[str, float]
) -> None:
    """Runs the cases in each dtype, prints the errors, and exits with 1 unless all pass."""
    sys.exit(not all_pass(options, cases, tolerances))
