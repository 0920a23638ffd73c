"""Starts, asks and stops a process of `compiled_peer.py`."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from processes import Failure, cause

SCRIPT = Path(__file__).with_name("compiled_peer.py")
# Many peers compile at once, so each gets only a few processes for Triton's compiler.
COMPILE_THREADS = 4


class Peer:
    """PyTorch with one network at one batch size. It starts to compile at once."""

    def __init__(self, name: str, batch: int, log: Path, many_streams: bool) -> None:
        variables = {"TORCHINDUCTOR_COMPILE_THREADS": str(COMPILE_THREADS)}
        if many_streams:
            # gpulanes asks for as many, so that no two streams share a hardware queue.
            variables["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
        self.log = log
        self.connection, theirs = Pipe()
        with theirs, log.open("wb") as output:
            self.process = subprocess.Popen(
                [sys.executable, SCRIPT, name, str(batch), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                env=variables | dict(os.environ),
                process_group=0,
            )

    def receive(self, timeout: float) -> Any:
        """Returns the next message. The first one is PyTorch's version, and means "ready"."""
        try:
            if self.connection.poll(timeout):
                return self.connection.recv()
            reason = f"no answer after {timeout:.0f} s"
        except (EOFError, OSError):
            reason = cause(self.log.read_text(errors="replace"))
        self.stop()
        raise Failure(reason)

    def measure(self, timeout: float, **request: Any) -> dict[str, Any]:
        # If the process has ended, `receive` says why.
        with contextlib.suppress(OSError):
            self.connection.send(request)
        result: dict[str, Any] = self.receive(timeout)
        return result

    def stop(self) -> None:
        """Ends the process with its compilers, which frees its share of the GPU."""
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        self.connection.close()
