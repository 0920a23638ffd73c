"""Runs child processes under time limits, and with caches that the caller controls."""

from __future__ import annotations

import math
import os
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

# A figure counts as a regression if it takes more than this many times as long as the baseline's.
SLOWER = 1.05


class Failure(Exception):
    """A measurement could not be made. The others go on."""


@dataclass(frozen=True)
class Finished:
    stdout: str
    seconds: float


class Deadline:
    """The time by which a whole script should have ended."""

    def __init__(self, seconds: float | None) -> None:
        self.start = time.monotonic()
        self.seconds = math.inf if seconds is None else seconds

    def elapsed(self) -> float:
        return time.monotonic() - self.start

    def has_passed(self) -> bool:
        return self.elapsed() >= self.seconds

    def limit(self, timeout: float = math.inf) -> float:
        """Shortens a child's time limit to the time that is left."""
        left = self.seconds - self.elapsed()
        if left <= 0:
            raise Failure("the deadline has passed")
        return min(timeout, left)


def cause(output: str) -> str:
    """The end of a failed child's output, from its last line that speaks of an error."""
    lines = [line.strip() for line in output.splitlines() if line.strip()] or ["no message"]
    errors = [index for index, line in enumerate(lines) if "error:" in line.lower()]
    return " ".join(lines[max(errors, default=-1) :])[:300]


def run(command: Sequence[str | Path], timeout: float, caches: Path | None = None) -> Finished:
    """Runs a command. gpulanes' caches and the CUDA driver's are in `caches`, if that is given."""
    variables = dict(os.environ)
    if caches:
        caches.mkdir(parents=True, exist_ok=True)
        # gpulanes ignores a relative path.
        variables["XDG_CACHE_HOME"] = str(caches.resolve())
        variables["CUDA_CACHE_PATH"] = str(caches.resolve() / "cuda")
    start = time.perf_counter()
    try:
        child = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env=variables,
            timeout=timeout,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise Failure(f"stopped after {timeout:.0f} s") from None
    except OSError as error:
        raise Failure(str(error)) from None
    if child.returncode != 0:
        raise Failure(f"exit status {child.returncode}: {cause(child.stderr)}")
    return Finished(child.stdout, time.perf_counter() - start)


def executable(text: str) -> Path:
    """An argument type. It finds a wrong path before any time is spent."""
    path = Path(text).resolve()
    if not (path.is_file() and os.access(path, os.X_OK)):
        raise SystemExit(f"error: {text} is not an executable file")
    return path
