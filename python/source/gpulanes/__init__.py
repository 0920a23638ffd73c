"""Keeps a GPU full of small convolutions, recurrent networks and matrix products.

`InferenceSession` runs ONNX models as onnxruntime's class of that name does, and
`gpulanes.onnxruntime.install()` makes other libraries use it. `Runtime`, `Model` and `Tensor` are
the native API, with futures, priorities and DLPack. Without a GPU, everything runs on the CPU.
"""

import atexit

from . import _native, errors, onnxruntime
from ._native import (
    Future,
    Graph,
    Model,
    Port,
    Recording,
    RnnWeights,
    Runtime,
    Scope,
    Stream,
    Streams,
    Tensor,
    Trace,
    Tracing,
)
from ._shared import from_dlpack, shared_runtime
from .errors import (
    Cancelled,
    DeadlineExceeded,
    DeviceLost,
    Error,
    ExchangeError,
    InvalidArgument,
    InvalidModel,
    OutOfMemory,
    ShutDown,
    TaskFailed,
    TooManyStreams,
    Unavailable,
    UnreadableFile,
    Unsupported,
)
from .onnxruntime import InferenceSession

__version__ = _native.VERSION
__all__ = [
    "Cancelled",
    "DeadlineExceeded",
    "DeviceLost",
    "Error",
    "ExchangeError",
    "Future",
    "Graph",
    "InferenceSession",
    "InvalidArgument",
    "InvalidModel",
    "Model",
    "OutOfMemory",
    "Port",
    "Recording",
    "RnnWeights",
    "Runtime",
    "Scope",
    "ShutDown",
    "Stream",
    "Streams",
    "TaskFailed",
    "Tensor",
    "TooManyStreams",
    "Trace",
    "Tracing",
    "Unavailable",
    "UnreadableFile",
    "Unsupported",
    "errors",
    "from_dlpack",
    "onnxruntime",
    "shared_runtime",
]

atexit.register(_native.stop_releasing)
