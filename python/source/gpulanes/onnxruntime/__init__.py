"""Stands in for the package `onnxruntime`.

Write `from gpulanes import onnxruntime`, or call `install()` before a library imports that.
"""

from __future__ import annotations

import sys

from . import capi
from ._devices import (
    choose,
    get_all_providers,
    get_available_providers,
    get_device,
)
from ._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from ._session import InferenceSession, ModelMetadata, NodeArg
from ._values import IOBinding, OrtValue

# Libraries compare this with the release of onnxruntime that they need.
__version__ = "1.32.0"
__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "capi",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]


def install(device: str = "auto", dtype: str = "float32") -> None:
    """Makes `import onnxruntime` give this module, and sets up all sessions made from now on.

    They run on `device`, whatever providers they ask for, and compute their `float32` in `dtype`.
    A module that has imported the real onnxruntime already keeps it.
    """
    choose(device, dtype)
    for name in [it for it in sys.modules if it.partition(".")[0] == "onnxruntime"]:
        del sys.modules[name]
    for name, module in list(sys.modules.items()):
        if f"{name}.".startswith(f"{__name__}."):
            sys.modules[name.removeprefix("gpulanes.")] = module


def get_version_string() -> str:
    """The release of onnxruntime that this module stands in for."""
    return __version__


def _accept(*arguments: object, **options: object) -> None:
    """Does nothing, because gpulanes has no telemetry or logger, and finds its own libraries."""


disable_telemetry_events = enable_telemetry_events = preload_dlls = _accept
set_default_logger_severity = set_default_logger_verbosity = _accept
