"""Chooses a session's device from its execution providers, unless `install` has chosen one."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from .._native import count_gpus
from .._shared import shared_runtime
from ..errors import InvalidArgument

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
Options = Mapping[str, Any]
Providers = Sequence[str | tuple[str, Options]]

_DTYPES = ["float32", "float16", "bfloat16", "f32", "f16", "bf16"]
_installed_device: str | None = None
_installed_dtype = "float32"


def choose(device: str, dtype: str) -> None:
    """Sets the device and the dtype of all later sessions."""
    global _installed_device, _installed_dtype
    if dtype not in _DTYPES:
        raise InvalidArgument(f"a model runs in float32, float16 or bfloat16, not {dtype!r}")
    # A device that was named is opened now, so that its error does not surface inside a library.
    if device not in ("auto", "cpu"):
        shared_runtime(device)
    _installed_device, _installed_dtype = device, dtype


def installed_dtype() -> str:
    return _installed_dtype


def device_for(providers: Providers | None, options: Sequence[Options] | None) -> str:
    """The device of the first provider that is there. As in onnxruntime, others only warn."""
    providers = [providers] if isinstance(providers, str) else providers or []
    if options and len(options) != len(providers):
        raise InvalidArgument(
            f"there must be as many providers as provider_options: {providers!r}, {options!r}"
        )
    if _installed_device or not providers:
        return _installed_device or "auto"
    for provider, given in zip(providers, options or [{}] * len(providers), strict=True):
        name, settings = (provider, given) if isinstance(provider, str) else provider
        if name == CPU:
            break
        if name == CUDA and _gpus():
            # Its other options choose among allocators, streams and algorithms.
            return f"cuda:{settings.get('device_id', 0)}"
        available = ", ".join(get_available_providers())
        warnings.warn(f"{name} is not available; there is {available}", stacklevel=4)
    return "cpu"


_gpus = functools.cache(count_gpus)


def get_all_providers() -> list[str]:
    """The providers that gpulanes can stand in for."""
    return [CUDA, CPU]


def get_available_providers() -> list[str]:
    """The providers that a session could get now."""
    return [CUDA, CPU] if _installed_device != "cpu" and _gpus() else [CPU]


def get_device() -> str:
    """`GPU` if a session could run on one, and otherwise `CPU`."""
    return "GPU" if CUDA in get_available_providers() else "CPU"
