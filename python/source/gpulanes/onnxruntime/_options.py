"""The options of sessions and of runs. Those that only tune onnxruntime do nothing here."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum

from .._native import Scope
from ..errors import InvalidArgument, Unsupported

# Each of these configuration entries would change results, unless it has one of these values.
_NEUTRAL_VALUES = {
    "mlas.enable_gemm_fastmath_arm64_bfloat16": ("0",),
    "optimization.enable_cast_chain_elimination": ("0",),
    "optimization.enable_gelu_approximation": ("0",),
    "session.load_model_format": ("", "ONNX"),
    "session.model_external_initializers_file_folder_path": ("",),
    "session.set_denormal_as_zero": ("0",),
}


class GraphOptimizationLevel(IntEnum):
    """Has no effect, because gpulanes always optimises."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """Has no effect."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    """Has no effect."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


def unsupported(option: str) -> Unsupported:
    return Unsupported(f"gpulanes does not honour {option}", items=[option])


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise InvalidArgument(f"there is no configuration entry {key!r}", name=key)
    return entries[key]


@dataclass(eq=False, slots=True)
class SessionOptions:
    """The options of a session. Only `use_deterministic_compute` has an effect."""

    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    intra_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _entries: dict[str, str] = field(default_factory=dict)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Keeps the entry, or raises `Unsupported` if it would change results."""
        if value not in _NEUTRAL_VALUES.get(key, (value,)):
            raise unsupported(f"{key}={value}")
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        """The value that was added for `key`."""
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, extent: int) -> None:
        """Has no effect, because each set of shapes gets its own graph anyway."""

    def add_free_dimension_override_by_denotation(self, denotation: str, extent: int) -> None:
        """Has no effect, because each set of shapes gets its own graph anyway."""

    def add_initializer(self, name: str, value: object) -> None:
        """Raises `Unsupported`."""
        raise unsupported(f"add_initializer({name!r})")

    def add_external_initializers(self, names: list[str], values: object) -> None:
        """Raises `Unsupported`."""
        raise unsupported(f"add_external_initializers({names!r})")

    def register_custom_ops_library(self, path: str) -> None:
        """Raises `Unsupported`."""
        raise unsupported(f"register_custom_ops_library({path!r})")


@dataclass(eq=False, slots=True)
class RunOptions:
    """The options of a run. Only `terminate` has an effect."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    _entries: dict[str, str] = field(default_factory=dict)
    _terminate: bool = False
    _scopes: set[Scope] = field(default_factory=set)

    @property
    def terminate(self) -> bool:
        """While it is true, the runs with these options are cancelled, also those under way."""
        return self._terminate

    @terminate.setter
    def terminate(self, terminate: bool) -> None:
        self._terminate = terminate
        for scope in self._scopes.copy() if terminate else ():
            scope.cancel()

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Keeps the entry, which has no effect."""
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        """The value that was added for `key`."""
        return _entry(self._entries, key)

    @contextlib.contextmanager
    def _scope_in(self, parent: Scope) -> Iterator[Scope]:
        """A scope for one run, which `terminate` cancels."""
        scope = parent.scope()
        # Either the setter sees the scope, or this sees its flag.
        self._scopes.add(scope)
        if self._terminate:
            scope.cancel()
        try:
            yield scope
        finally:
            self._scopes.discard(scope)
