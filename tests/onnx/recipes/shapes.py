"""Recipes for operators that make tensors or rearrange them."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import numpy_helper

from .draws import ALL, F32, FLOATS, I32, I64, INTEGERS, element, require
from .graph import Graph, recipe

RANKED = range(1, 5)


@recipe("Constant")
def constant(g: Graph, op: str) -> None:
    forms: dict[str, Any] = {"value_int": g.between(-9, 9), "value_ints": g.several(3, -9, 2**60)}
    forms |= {"value_float": 1.25, "value_floats": [0.5, -2.0]}
    if g.opset >= 12 and g.chance():
        key = g.choice(list(forms))
        g.add(op, **{key: forms[key]})
    else:
        g.add(op, value=numpy_helper.from_array(g.array(g.dtype(ALL), g.shape(g.between(0, 3)))))


@recipe("ConstantOfShape")
def constant_of_shape(g: Graph, op: str) -> None:
    shape = g.add("Shape", g.pick(ALL)) if g.chance() else np.array(g.shape(g.between(0, 4)), I64)
    g.add(op, shape, value=g.maybe(numpy_helper.from_array(g.array(g.dtype(ALL), [1])), 0.8))


@recipe("Range")
def arange(g: Graph, op: str) -> None:
    dtype = g.dtype(g.types(op))
    start, step = g.array(dtype, [], dtype != I64), g.choice([-3, -2, -1, 1, 2, 4])
    require(abs(float(start)) < 2**62)
    limit = start + dtype.type(np.sign(step) * g.between(-2, 12))
    g.add(op, start, np.array(limit), np.array(step / 4 if dtype.kind == "f" else step, dtype))


@recipe("EyeLike")
def eye(g: Graph, op: str) -> None:
    x = g.pick(g.types(op), [2])
    g.add(op, x, k=g.maybe(g.between(-4, 4)), dtype=g.maybe(element(g.dtype(ALL))))


@recipe("Shape Size")
def measure(g: Graph, op: str) -> None:
    ends = {key: g.maybe(g.between(-5, 5), 0.4) for key in ("start", "end") if op == "Shape"}
    g.add(op, g.pick(ALL), count=1, **ends)


@recipe("Reshape")
def reshape(g: Graph, op: str) -> None:
    x = g.pick(ALL)
    shape = g.factors(x.array.size, g.between(0, 5))
    if 0 in shape:
        require(g.opset >= 14)
        g.add(op, x, shape=shape, allowzero=1)
        return
    shape = [0 if x.shape[i : i + 1] == [n] and g.chance() else n for i, n in enumerate(shape)]
    if shape and g.chance():
        shape[g.axis(len(shape))] = -1
    g.add(op, x, shape=shape)


@recipe("Flatten")
def flatten(g: Graph, op: str) -> None:
    x = g.pick(g.types(op), RANKED)
    g.add(op, x, axis=g.maybe(g.spell(g.between(0, x.rank), x.rank), 0.8))


@recipe("Squeeze")
def squeeze(g: Graph, op: str) -> None:
    x = g.pick(ALL, RANKED)
    axes = [axis for axis in g.axes(x.rank) if x.shape[axis] == 1]
    g.add(op, x, axes=axes or None)


@recipe("Unsqueeze")
def unsqueeze(g: Graph, op: str) -> None:
    x, count = g.pick(ALL), g.between(1, 2)
    g.add(op, x, axes=g.axes(x.rank + count, count)[:count])


@recipe("Transpose")
def transpose(g: Graph, op: str) -> None:
    x = g.pick(ALL, range(1, 6))
    g.add(op, x, perm=g.maybe(g.rng.permutation(x.rank).tolist(), 0.8))


@recipe("Expand")
def expand(g: Graph, op: str) -> None:
    x = g.pick(ALL)
    g.add(op, x, shape=g.compatible(x.shape))


@recipe("Tile")
def tile(g: Graph, op: str) -> None:
    x = g.pick(ALL, RANKED)
    g.add(op, x, repeats=[g.choice([0, 1, 1, 1, 1, 2, 2, 3]) for _ in x.shape])


@recipe("Concat")
def concat(g: Graph, op: str) -> None:
    x = g.pick(ALL, RANKED)
    axis, parts = g.axis(x.rank), [x]
    for _ in range(g.between(0, 3)):
        shape = x.shape
        shape[axis] = g.between(0, 3)
        parts.insert(g.between(0, len(parts)), x if g.chance(0.2) else g.like(x, shape))
    g.add(op, *parts, axis=axis)


@recipe("Split")
def split(g: Graph, op: str) -> None:
    x, count = g.pick(ALL, RANKED), g.between(1, 3)
    extent = x.shape[axis := g.axis(x.rank)]
    if g.chance():
        cuts = [0, *sorted(g.several(count - 1, 0, extent)), extent]
        g.add(op, x, axis=axis, split=np.diff(cuts), count=count)
    else:
        is_last_left = g.opset >= 18 and -(-extent // count) * (count - 1) < extent
        require(extent % count == 0 or is_last_left)
        g.add(op, x, axis=axis, num_outputs=count, count=count)


@recipe("Slice")
def slices(g: Graph, op: str) -> None:
    x = g.pick(ALL, RANKED)
    axes, dtype = g.axes(x.rank), g.choice([I64, I64, I32])
    bounds = []
    for extent in (x.shape[axis] for axis in axes):
        step = g.choice([1, 1, 1, 2, 3, -1, -2]) if g.opset >= 10 else 1
        low = g.choice([0, 1, -extent, -extent - 2, g.between(-extent, extent)])
        high = g.choice([extent, -1, extent + 2, np.iinfo(dtype).max, g.between(-extent, extent)])
        backwards = (min(high, extent + 2), g.choice([low, np.iinfo(dtype).min]), step)
        bounds.append((low, high, step) if step > 0 else backwards)
    starts, ends, steps = np.array(bounds, dtype).T.copy()
    g.add(op, x, starts=starts, ends=ends, axes=np.array(axes, dtype), steps=steps)


@recipe("Pad")
def pad(g: Graph, op: str) -> None:
    mode = g.choice(["constant", "constant", "edge", "reflect"] + ["wrap"] * (g.opset >= 19))
    x = g.pick(g.types(op), RANKED, empty=mode == "constant")
    axes = g.axes(x.rank) if g.opset >= 18 and g.chance() else None
    extents = [x.shape[axis] for axis in axes or range(x.rank)]
    pads = [g.between(0, min(3, n - 1) if mode == "reflect" else 3) for n in extents * 2]
    if mode == "constant" and g.chance(0.4):
        index = g.between(0, len(pads) - 1)
        pads[index] = -g.between(0, extents[index % len(extents)])
    value = g.maybe(g.array(x.dtype, []))
    g.add(op, x, pads=pads, mode=mode, constant_value=value, value=value, axes=axes)


@recipe("CenterCropPad")
def center_crop_pad(g: Graph, op: str) -> None:
    x = g.pick(ALL, RANKED, empty=False)
    axes = g.maybe(g.axes(x.rank))
    g.add(op, x, g.integers([len(axes or x.shape)], 1, 7, g.choice([I32, I64])), axes=axes)


@recipe("Trilu")
def triangle(g: Graph, op: str) -> None:
    g.add(op, g.pick(ALL, range(2, 5)), k=g.maybe(g.between(-5, 5), 0.7), upper=g.flag())


@recipe("DepthToSpace SpaceToDepth")
def blocks(g: Graph, op: str) -> None:
    x, size = g.pick(ALL, [4]), g.between(1, 3)
    if op == "DepthToSpace":
        x = g.add("Tile", x, repeats=[1, size**2, 1, 1]) if x.shape[1] % size**2 else x
        g.add(op, x, blocksize=size, mode=g.choice([None, "DCR", "CRD"]))
    else:
        x = g.add("Tile", x, repeats=[1, 1, *(size if n % size else 1 for n in x.shape[2:])])
        g.add(op, x, blocksize=size)


@recipe("Resize Upsample")
def resize(g: Graph, op: str) -> None:
    mode = g.choice(["nearest", "linear"] + ["cubic"] * (g.opset >= 11))
    # The reference evaluator resizes in float64, which rounds large 64-bit integers.
    integers = [it for it in INTEGERS if it.itemsize < 8 and mode == "nearest"]
    types = [*FLOATS, *integers]
    x = g.pick(types, [2, 4], empty=False)
    kept = [1.0] * (x.rank - 2)
    # With these scales, a coordinate that lies between two elements is computed exactly.
    factors = [1, 2, 4] + [0.5] * (op == "Resize") + [1.5, 3] * (mode != "nearest")
    scales = np.array(kept + [g.choice(factors) for _ in range(2)], F32)
    sizes = (scales * x.shape).astype(I64)
    require(sizes.all())
    if g.opset < 11:
        g.add(op, x, scales=scales, mode=mode)
        return
    transforms = ["half_pixel", "asymmetric", "pytorch_half_pixel"]
    transforms += ["half_pixel_symmetric"] * (g.opset >= 19) + ["align_corners"]
    settings: dict[str, Any] = {"coordinate_transformation_mode": g.choice(transforms)}
    if mode == "nearest":
        require("align_corners" not in settings.values())
        require((sizes == scales * x.shape).all())
        settings["nearest_mode"] = g.choice([None, "round_prefer_ceil", "floor", "ceil"])
    else:
        sizes[-2:] = g.several(2, 1, 9)
        settings |= {"antialias": g.maybe(1, 0.2), "cubic_coeff_a": g.maybe(-0.5)}
        settings["exclude_outside"] = g.flag() if mode == "cubic" else None
    if g.opset >= 18 and g.chance(0.3):
        settings["axes"], scales, sizes = [x.rank - 2, x.rank - 1], scales[-2:], sizes[-2:]
    if g.opset < 13:
        settings["roi"] = settings["scales"] = g.constant(np.zeros(0, F32))
    g.add(op, x, mode=mode, **settings | g.choice([{"scales": scales}, {"sizes": sizes}]))
