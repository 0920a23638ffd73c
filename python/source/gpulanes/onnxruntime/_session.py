"""`InferenceSession`, on a `gpulanes.Model`."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from .._native import Model, Port
from .._shared import shared_runtime
from ..errors import Error, InvalidArgument, Unavailable
from . import _devices
from ._options import RunOptions, SessionOptions, unsupported
from ._values import IOBinding, OrtValue, type_name

# A session keeps a model for this many lists of outputs.
_MAX_SELECTIONS = 64
_NO_FALLBACK = "session.disable_cpu_ep_fallback"


@dataclass(frozen=True, eq=False)
class NodeArg:
    """An input or an output. Its `shape` lists extents, names and `None`."""

    name: str
    type: str
    shape: list[Any]


@dataclass(frozen=True)
class ModelMetadata:
    """What a model's file says about the model."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]
    graph_description: str = ""


def _node_args(ports: list[Port]) -> list[NodeArg]:
    return [NodeArg(port.name, type_name(port.dtype), port.shape or []) for port in ports]


class InferenceSession:
    """Runs an ONNX model, from a path or from bytes, as onnxruntime's class of this name does.

    The first of `providers` that is available gives the device. Without any, that is a GPU if
    there is one. `dtype` is what the model's `float32` is computed in. `install()` overrides the
    providers, and sets the default dtype. Calls from several threads at once are batched.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: _devices.Providers | None = None,
        provider_options: Sequence[_devices.Options] | None = None,
        *,
        dtype: str | None = None,
        **ignored: object,
    ) -> None:
        # Private names are mangled, so that they cannot clash with those of a subclass.
        self.__options = sess_options or SessionOptions()
        if self.__options.optimized_model_filepath:
            raise unsupported("optimized_model_filepath")
        self.__source, self.__dtype = path_or_bytes, dtype or _devices.installed_dtype()
        self.__load(providers, provider_options)
        # These are private in onnxruntime, but libraries read them.
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        self._model_path = os.fspath(path_or_bytes) if is_path else None
        self._model_bytes = None if is_path else path_or_bytes

    def __load(
        self, providers: _devices.Providers | None, options: Sequence[_devices.Options] | None
    ) -> None:
        runtime = shared_runtime(
            _devices.device_for(providers, options),
            deterministic=bool(self.__options.use_deterministic_compute),
        )
        if runtime.device == "cpu" and self.__options._entries.get(_NO_FALLBACK) == "1":
            raise Unavailable(f"the session would run on the CPU, but {_NO_FALLBACK} is set")
        model = Model(runtime, self.__source, dtype=self.__dtype, match_named_dimensions=False)
        self.__selections: dict[tuple[str, ...], Model] = {}
        self.__runtime, self.__model = runtime, model
        self._provider_options = InferenceSession.get_provider_options(self)
        self._providers = list(self._provider_options)

    @property
    def gpulanes_model(self) -> Model:
        """The model underneath, for its statistics, its streams and asyncio."""
        return self.__model

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[NDArray[Any]]:
        """Returns the outputs with these names, or all of them for `None` or an empty list."""
        model = self.__select(output_names) if output_names else self.__model
        if run_options is None:
            return model.run(input_feed)
        with run_options._scope_in(self.__runtime) as scope:
            return model.within(scope).run(input_feed)

    def __select(self, output_names: Sequence[str]) -> Model:
        if isinstance(output_names, str):
            raise InvalidArgument(f"output_names must be a list, not the string {output_names!r}")
        names, selections = tuple(output_names), self.__selections
        model = selections.get(names)
        if model is None:
            if len(selections) >= _MAX_SELECTIONS:
                selections.clear()
            model = selections[names] = self.__model.with_outputs(names)
        return model

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[NDArray[Any]], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Starts a run, and then calls `callback(outputs, user_data, error)` on a new thread."""
        model = self.__select(output_names) if output_names else self.__model
        watch = (run_options or RunOptions())._scope_in(self.__runtime)
        future = model.within(watch.__enter__()).submit(input_feed)

        def finish() -> None:
            try:
                outputs, message = future.wait(), ""
            except Error as error:
                outputs, message = [], str(error)
            watch.__exit__(None, None, None)
            callback(outputs, user_data, message)

        threading.Thread(target=finish).start()

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """Like `run`, with each array in an `OrtValue`."""
        arrays = InferenceSession.run(self, output_names, input_dict_ort_values, run_options)
        return [OrtValue(array) for array in arrays]

    def io_binding(self) -> IOBinding:
        """An empty binding for `run_with_iobinding`."""
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        """Runs the model on the inputs that are bound, for the outputs that are bound."""
        if not iobinding._outputs:
            raise InvalidArgument("no output is bound, but a run must return one")
        names = list(iobinding._outputs)
        iobinding._deliver(InferenceSession.run(self, names, iobinding._inputs, run_options))

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that a run must be given."""
        return _node_args(self.__model.inputs)

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, in order."""
        return _node_args(self.__model.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default in the model."""
        return _node_args(self.__model.optional_inputs)

    def get_modelmeta(self) -> ModelMetadata:
        """What the model's file says about it."""
        fields = self.__model.metadata
        del fields["producer_version"]
        return ModelMetadata(custom_metadata_map=fields.pop("properties"), **fields)

    def get_providers(self) -> list[str]:
        """The providers in use. The list starts with CUDA's only if the model runs on a GPU."""
        return list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """The options of each provider in use."""
        kind, _, index = self.__runtime.device.partition(":")
        on_gpu = {_devices.CUDA: {"device_id": index}} if kind == "cuda" else {}
        return {**on_gpu, _devices.CPU: {}}

    def set_providers(
        self,
        providers: _devices.Providers | None = None,
        provider_options: Sequence[_devices.Options] | None = None,
    ) -> None:
        """Loads the model again, on the device of these providers."""
        self.__load(providers, provider_options)

    def get_session_options(self) -> SessionOptions:
        """The options that the session was made with."""
        return self.__options

    def end_profiling(self) -> str:
        """Returns no file's name. See `gpulanes.Scope.trace` instead."""
        return ""

    def disable_fallback(self) -> None:
        """Does nothing, because a session never moves to another device by itself."""

    enable_fallback = disable_fallback
