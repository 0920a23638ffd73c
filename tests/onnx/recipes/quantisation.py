"""Recipes for quantised operators. Their scales either make a tie exact or rule it out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .draws import F32, I8, I32, INTEGERS, U8, DType, element, require
from .graph import Graph, recipe
from .layers import groups, right_factor, window
from .oracles import Array, Value


def scales(g: Graph, shape: Sequence[int], options: Sequence[float] = (0.25, 0.5, 1)) -> Array:
    return np.asarray(g.rng.choice(options, shape), F32)


def full_range(g: Graph, dtype: DType, shape: Sequence[int]) -> Array:
    return g.integers(shape, np.iinfo(dtype).min, np.iinfo(dtype).max, dtype)


def granularity(g: Graph, x: Value) -> tuple[list[int], dict[str, Any]]:
    """The shape of the scales and its attributes: for the tensor, for an axis or for blocks."""
    if g.opset < 13 or not x.rank or not x.array.size or g.chance(0.4):
        return [], {}
    axis, shape = g.axis(x.rank), x.shape
    if g.opset < 21 or g.chance(0.6):
        return [shape[axis]], {"axis": axis}
    size = g.between(1, shape[axis])
    shape[axis] = -(-shape[axis] // size)
    require(np.prod(shape) > 1)
    return shape, {"axis": axis, "block_size": size}


@recipe("QuantizeLinear")
def quantize(g: Graph, op: str) -> None:
    x, dtype = g.pick([F32], exact=True), g.choice(g.types(op, 2, INTEGERS))
    shape, settings = granularity(g, x)
    zero = g.maybe(full_range(g, dtype, shape), 0.7)
    settings["output_dtype"] = g.maybe(element(dtype)) if zero is None else None
    g.add(op, x, scales(g, shape, [2**-6, 0.037, 0.37, 0.5, 2]), zero, **settings)


@recipe("DequantizeLinear")
def dequantize(g: Graph, op: str) -> None:
    x = g.pick(g.types(op, among=INTEGERS))
    shape, settings = granularity(g, x)
    zero = None if x.dtype == I32 else g.maybe(full_range(g, x.dtype, shape), 0.7)
    g.add(op, x, scales(g, shape, [0.037, 0.25, 0.1]), zero, **settings)


@recipe("DynamicQuantizeLinear")
def dynamic_quantize(g: Graph, op: str) -> None:
    x = g.pick([F32], exact=True, empty=False)
    with_zero = np.append(x.array.astype(np.float64), 0)
    require(np.ptp(with_zero))
    require((np.abs(with_zero * 255 / np.ptp(with_zero) % 1 - 0.5) > 1e-3).all())
    g.add(op, x, count=3)


def product(
    g: Graph, op: str, x: Value, w: Array, channels: list[int], bias: Array | None, **settings: Any
) -> None:
    x_zero, w_zero = full_range(g, x.dtype, []), full_range(g, w.dtype, [])
    if op.endswith("Integer"):
        w_zero = full_range(g, w.dtype, channels) if op == "MatMulInteger" else w_zero
        g.add(op, x, w, g.maybe(x_zero, 0.7), g.maybe(w_zero, 0.7), **settings)
        return
    operands = [scales(g, []), x_zero, w, scales(g, channels), np.full(channels, w_zero)]
    # The reference evaluator adds the zero point before it rounds, so an odd one would move ties.
    operands += [scales(g, [], [16, 64, 256]), np.asarray(g.array(x.dtype, []) // 2 * 2)]
    g.add(op, x, *operands, bias, **settings)


@recipe("MatMulInteger QLinearMatMul")
def matmul(g: Graph, op: str) -> None:
    x = g.pick([U8, I8], range(1, 5))
    # ONNX Runtime leaves the result of an empty sum uninitialised.
    require(x.shape[-1])
    w = full_range(g, g.choice([U8, I8]), right_factor(g, x.shape))
    product(g, op, x, w, [w.shape[1]] if w.ndim == 2 and w.size and g.chance() else [], None)


@recipe("ConvInteger QLinearConv")
def conv(g: Graph, op: str) -> None:
    x = g.pick([U8, I8], [3, 4, 4, 5], empty=False)
    settings, group = window(g, x.shape[2:]), groups(g, x.shape[1])
    filters = group * g.between(1, 3)
    shape = [filters, x.shape[1] // group, *settings["kernel_shape"]]
    w, bias = full_range(g, g.choice([U8, I8]), shape), g.integers([filters], -999, 999, I32)
    product(g, op, x, w, g.choice([[], [filters]]), g.maybe(bias), group=group, **settings)
