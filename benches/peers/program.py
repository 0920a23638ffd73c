"""Runs, tunes and times exported networks with one build of the `gpulanes` program."""

from __future__ import annotations

import json
import math
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from processes import Deadline, Failure, run

# What `gpulanes bench MODEL.onnx --dtype f16 --check` allows.
TOLERANCE = 3e-2


@dataclass(frozen=True)
class Load:
    """How a network is kept busy, and the objective that suits that."""

    batch: int
    in_flight: int
    objective: str
    # The load that PyTorch is timed under, if that is another.
    peer_load: str | None = None


LOADS = {
    "latency": Load(batch=1, in_flight=1, objective="latency"),
    # One batch runs at a time, so each of its tasks has the GPU to itself.
    "batch-64": Load(batch=64, in_flight=1, objective="latency"),
    "16-in-flight": Load(batch=1, in_flight=16, objective="throughput"),
    # The peer gets ready-made batches, and gpulanes has to form its own.
    "128-clients": Load(batch=1, in_flight=128, objective="latency", peer_load="batch-64"),
}

# The ways in which `architectures.py` can call `torch.onnx.export`. The first is the default.
EXPORTERS = ["torchscript", "dynamo", "opset-13", "fixed-batch"]


class Network:
    """The files of one exported network."""

    def __init__(self, name: str, parent: Path, exporter: str = EXPORTERS[0]) -> None:
        self.name, self.exporter = name, exporter
        self.folder = parent / (name if exporter == EXPORTERS[0] else f"{name}-{exporter}")
        self.model = self.folder / "model.onnx"

    def export(self, batches: set[int], timeout: float) -> None:
        if not (self.folder / "expected.npy").exists():
            script = Path(__file__).with_name("architectures.py")
            run([sys.executable, script, self.name, self.folder, self.exporter], timeout)
        for batch in batches:
            np.save(self.input(batch), self.repeated("items.npy", batch))

    def input(self, batch: int) -> Path:
        return self.folder / f"input-{batch}.npy"

    def repeated(self, file: str, batch: int) -> NDArray[Any]:
        rows: NDArray[Any] = np.load(self.folder / file)
        return rows.take(np.arange(batch), axis=0, mode="wrap")

    def error(self, output: NDArray[Any], batch: int) -> float:
        """The largest difference from the reference, over the reference's largest magnitude."""
        expected = self.repeated("expected.npy", batch)
        if output.shape != expected.shape:
            raise Failure(f"the output has shape {output.shape} instead of {expected.shape}")
        error = float(np.abs(output - expected).max() / np.abs(expected).max())
        if not math.isfinite(error):
            raise Failure("the output is not finite")
        return error


@dataclass(frozen=True)
class Prepared:
    """The outcome of a first run, which leaves the kernels and tuning choices in `caches`."""

    caches: Path
    objective: str | None
    seconds: float
    error: float


@dataclass(frozen=True)
class Program:
    path: Path
    device: str
    # A folder of this build's own, so that no build profits from another's kernels.
    scratch: Path
    deadline: Deadline
    dtype: str

    def command(self, verb: str, network: Network, objective: str | None) -> list[str | Path]:
        flags = [f"--device={self.device}", f"--dtype={self.dtype}", "--json"]
        flags += [f"--tune={objective}"] if objective else []
        return [self.path, verb, network.model, *flags]

    def prepare(
        self,
        network: Network,
        batch: int,
        objective: str | None,
        timeout: float,
        kernels_of: Prepared | None = None,
    ) -> Prepared:
        """Runs a network once and checks its output.

        The caches start empty, but for a copy of what the run `kernels_of` left.
        """
        self.scratch.mkdir(parents=True, exist_ok=True)
        caches = Path(tempfile.mkdtemp(dir=self.scratch))
        if kernels_of:
            shutil.copytree(kernels_of.caches, caches, dirs_exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.scratch) as outputs:
            files = [f"--input=x={network.input(batch)}", f"--output={outputs}"]
            command = [*self.command("run", network, objective), *files]
            seconds = run(command, self.deadline.limit(timeout), caches).seconds
            error = network.error(np.load(Path(outputs, "0.npy")), batch)
        return Prepared(caches, objective, seconds, error)

    def bench(
        self, network: Network, load: Load, prepared: Prepared, flags: list[str], timeout: float
    ) -> dict[str, Any]:
        """Returns the JSON report of `gpulanes bench`."""
        command = self.command("bench", network, prepared.objective)
        command += [f"--input=x={network.input(load.batch)}", f"--in-flight={load.in_flight}"]
        finished = run([*command, *flags], self.deadline.limit(timeout), prepared.caches)
        try:
            report: dict[str, Any] = json.loads(finished.stdout)
        except ValueError as error:
            raise Failure(f"the report is not JSON: {error}") from None
        return report
