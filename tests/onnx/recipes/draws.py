"""Draws numbers, shapes and arrays, and reads what each version of an operator allows."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import onnx

from .oracles import Array, Rejected

T = TypeVar("T")
DType = np.dtype[Any]
Types = Sequence[DType]

F16, F32, F64, I32, I64, I8, U8, BOOL = map(
    np.dtype, ["f2", "f4", "f8", "i4", "i8", "i1", "u1", "?"]
)
FLOATS: Types = [F32, F16, F64]
INTEGERS: Types = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
ALL: Types = [*FLOATS, *INTEGERS, BOOL]


def element(dtype: DType) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(dtype))


@functools.cache
def schema(op: str, opset: int) -> Any:
    """The operator's definition, or nothing if the opset lacks it."""
    found = onnx.defs.get_schema(op, opset) if onnx.defs.has(op, opset) else None
    return None if found and found.deprecated else found


def require(condition: object) -> None:
    if not condition:
        raise Rejected("a recipe's condition does not hold")


class Draws:
    def __init__(self, rng: np.random.Generator, opset: int) -> None:
        self.rng, self.opset = rng, opset

    def types(self, op: str, index: int = 0, among: Types = ALL) -> Types:
        """The types that an input of the operator may have."""
        allowed = schema(op, self.opset).inputs[index].types
        names = {it: onnx.TensorProto.DataType.Name(element(it)).lower() for it in among}
        return [it for it in among if f"tensor({names[it]})" in allowed]

    def chance(self, probability: float = 0.5) -> bool:
        return self.rng.random() < probability

    def between(self, low: int, high: int) -> int:
        """Both ends are included."""
        require(low <= high)
        return int(self.rng.integers(low, high + 1))

    def several(self, count: int, low: int, high: int) -> list[int]:
        return [self.between(low, high) for _ in range(count)]

    def choice(self, options: Sequence[T]) -> T:
        return options[self.between(0, len(options) - 1)]

    def maybe(self, value: T, probability: float = 0.5) -> T | None:
        return value if self.chance(probability) else None

    def flag(self) -> int | None:
        return self.choice([None, 0, 1, 1])

    def dtype(self, types: Types) -> DType:
        usual = [it for it in types if it in (F32, I64)]
        return self.choice(usual if usual and self.chance(0.4) else types)

    def spell(self, axis: int, rank: int) -> int:
        """The axis, which is sometimes counted from the end."""
        return axis - rank if self.opset >= 11 and axis < rank and self.chance(0.4) else axis

    def axis(self, rank: int) -> int:
        return self.spell(self.between(0, rank - 1), rank)

    def axes(self, rank: int, least: int = 1) -> list[int]:
        chosen = self.rng.permutation(rank)[: self.between(least, rank)]
        return [self.spell(int(axis), rank) for axis in chosen]

    def shape(self, rank: int, may_be_empty: bool = True) -> list[int]:
        shape = [self.choice([1, 1, 2, 2, 3, 3, 4, 5, 7]) for _ in range(rank)]
        if rank and np.prod(shape) < 40 and self.chance(0.2):
            shape[self.between(0, rank - 1)] = self.choice([8, 16, 17, 33, 67])
        if rank and may_be_empty and self.chance(0.12):
            shape[self.between(0, rank - 1)] = 0
        return shape

    def factors(self, size: int, rank: int) -> list[int]:
        """A shape with that many elements."""
        require(rank or size == 1)
        shape = [1] * rank if size else [0, *self.several(rank - 1, 1, 3)]
        for factor in range(2, size + 1):
            while size % factor == 0:
                size //= factor
                shape[self.between(0, rank - 1)] *= factor
        return [int(extent) for extent in self.rng.permutation(shape)]

    def narrower(self, shape: Sequence[int]) -> list[int]:
        """A shape that broadcasts to the given one."""
        kept = shape[self.between(0, len(shape)) if self.chance(0.4) else 0 :]
        return [1 if self.chance(0.25) else extent for extent in kept]

    def compatible(self, shape: Sequence[int]) -> list[int]:
        """A shape that broadcasts with the given one."""
        wider = [self.between(1, 3) if it == 1 else it for it in shape]
        return self.narrower(self.several(self.chance(0.2), 1, 3) + wider)

    def integers(self, shape: Sequence[int], low: int, high: int, dtype: DType = I64) -> Array:
        """Both ends are included."""
        require(low <= high or 0 in shape)
        return np.asarray(self.rng.integers(low, max(low, high), shape, dtype, endpoint=True))

    def uniform(self, shape: Sequence[int], low: float, high: float, dtype: DType = F32) -> Array:
        return np.asarray(self.rng.uniform(low, high, shape), dtype)

    def array(self, dtype: DType, shape: Sequence[int], is_small: bool = False) -> Array:
        """Floats are multiples of 1/4, so that they tie often and their sums are exact."""
        if dtype.kind == "f":
            return np.asarray(self.integers(shape, -12, 12) / 4, dtype)
        if dtype == BOOL:
            return self.integers(shape, 0, 1).astype(BOOL)
        limits = np.iinfo(dtype)
        small = self.integers(shape, max(limits.min, -5), 5, dtype)
        if is_small or self.chance():
            return small
        if self.chance():
            return self.integers(shape, limits.min + 1, limits.max, dtype)
        # Neighbours that are this large differ only in bits that a float64 lacks.
        return np.asarray(small + dtype.type(limits.max // 3))
