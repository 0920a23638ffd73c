"""Finds NVIDIA's wheels among this interpreter's packages."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import os
from pathlib import Path

_LIBRARIES = ["libcudnn.so.9", "libcublas.so.13", "libcublas.so.12"]


def _is_loaded(library: str) -> bool:
    try:
        ctypes.CDLL(library, os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


@functools.cache
def folder() -> Path | None:
    """The folder in which runtimes look first. A process loads libraries once, so it is kept."""
    # Two copies of cuDNN in one process would mix their parts. If PyTorch has loaded one, the
    # system's loader returns that same copy.
    if os.environ.get("GPULANES_CUDA_DIR") or any(map(_is_loaded, _LIBRARIES)):
        return None
    package = importlib.util.find_spec("nvidia")
    folders = map(Path, package and package.submodule_search_locations or [])
    return next((it for it in folders if any(it.glob("*/lib/libcublas.so.*"))), None)
