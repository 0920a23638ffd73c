"""The runtimes that a whole process shares."""

from __future__ import annotations

import os
import threading
from typing import Any

from ._native import Runtime, Tensor

# These are DLPack's device types for a GPU's own memory and for managed memory.
_ON_GPU = (2, 13)

_runtimes: dict[tuple[str, bool], Runtime] = {}
_lock = threading.Lock()


def _reset_lock() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_reset_lock)


def shared_runtime(device: str = "auto", *, deterministic: bool = False) -> Runtime:
    """The runtime that all sessions on `device` use, from the first call on. Never shut it down."""
    key = ("cuda:0" if device == "cuda" else device, deterministic)
    with _lock:
        if key not in _runtimes:
            if device == "auto" and ("cuda:0", deterministic) in _runtimes:
                runtime = _runtimes["cuda:0", deterministic]
            else:
                runtime = Runtime(device, deterministic=deterministic)
            _runtimes[key] = _runtimes.setdefault((runtime.device, deterministic), runtime)
        return _runtimes[key]


def from_dlpack(source: Any, /) -> Tensor:
    """Calls `Scope.from_dlpack` on the shared runtime of the device that `source` is on."""
    kind, index = source.__dlpack_device__() if hasattr(source, "__dlpack_device__") else (0, 0)
    return shared_runtime(f"cuda:{index}" if kind in _ON_GPU else "cpu").from_dlpack(source)
