"""onnxruntime's wrappers of arrays, and its way to name a run's inputs and outputs beforehand."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import InvalidArgument
from ._options import unsupported


def type_name(dtype: str) -> str:
    """How onnxruntime spells the type of a tensor."""
    return f"tensor({ {'float32': 'float', 'float64': 'double'}.get(dtype, dtype) })"


class OrtValue:
    """An array on the host. To keep data on a GPU, use `gpulanes.Model` and tensors."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._array = array

    @staticmethod
    def ortvalue_from_numpy(
        numpy_obj: NDArray[Any], device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        """Wraps the array. One that is meant for another device is copied, but stays here."""
        return OrtValue(numpy_obj if device_type == "cpu" else numpy_obj.copy())

    def numpy(self) -> NDArray[Any]:
        """The array."""
        return self._array

    def shape(self) -> list[int]:
        """The extent of each axis."""
        return list(self._array.shape)

    def data_type(self) -> str:
        """The type, such as `tensor(float)`."""
        return type_name(self._array.dtype.name)

    def device_name(self) -> str:
        """Always `cpu`."""
        return "cpu"

    def is_tensor(self) -> bool:
        """Always true."""
        return True

    def update_inplace(self, np_arr: NDArray[Any]) -> None:
        """Overwrites the elements."""
        if (np_arr.dtype, np_arr.shape) != (self._array.dtype, self._array.shape):
            raise InvalidArgument(
                f"the value is {self._array.dtype} {self.shape()}, "
                f"but the array is {np_arr.dtype} {list(np_arr.shape)}"
            )
        self._array[...] = np_arr

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self._array, dtype) if copy else np.asarray(self._array, dtype)


class IOBinding:
    """The inputs and outputs of `InferenceSession.run_with_iobinding`. It takes no raw pointers."""

    def __init__(self, session: object) -> None:
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, OrtValue | None] = {}
        self._results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: NDArray[Any]) -> None:
        """Feeds the input from this array, as it is at each run."""
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Feeds the input from this value, as it is at each run."""
        self._inputs[name] = ortvalue

    def bind_input(self, name: str, *arguments: object, **options: object) -> None:
        """Raises `Unsupported`."""
        raise unsupported(f"a raw pointer for the input {name!r}")

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: object = None,
        shape: object = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Has each run return the output in a new array."""
        if buffer_ptr is not None:
            raise unsupported(f"a raw pointer for the output {name!r}")
        self._outputs[name] = None

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Has each run write the output over this value."""
        self._outputs[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        """The last run's outputs, in the order of their binding."""
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[NDArray[Any]]:
        """Copies of the last run's outputs."""
        return [value.numpy().copy() for value in self._results]

    def clear_binding_inputs(self) -> None:
        """Forgets the inputs."""
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        """Forgets the outputs."""
        self._outputs.clear()

    def synchronize_inputs(self) -> None:
        """Does nothing, because all values are on the host."""

    def synchronize_outputs(self) -> None:
        """Does nothing, because all values are on the host."""

    def _deliver(self, arrays: list[NDArray[Any]]) -> None:
        self._results = []
        for bound, array in zip(self._outputs.values(), arrays, strict=True):
            if bound:
                bound.update_inplace(array)
            self._results.append(bound or OrtValue(array))
