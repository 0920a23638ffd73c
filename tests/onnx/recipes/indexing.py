"""Recipes for operators that gather, scatter, sort or select."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .draws import ALL, BOOL, F32, I32, I64, DType, require
from .graph import Graph, recipe
from .oracles import Array, Value

RANKED = range(1, 5)


def from_either_end(g: Graph, indices: Array, extents: int | Sequence[int], dtype: DType) -> Array:
    is_negative = g.array(BOOL, indices.shape) & (g.opset >= 11 and g.chance())
    return np.asarray(indices - is_negative * np.array(extents, I64), dtype)


def reduction(g: Graph, x: Value) -> str | None:
    names = ["add", "mul"] * (g.opset >= 16) + ["max", "min"] * (g.opset >= 18)
    return g.choice([None, *names]) if x.dtype != BOOL else None


@recipe("Gather")
def gather(g: Graph, op: str) -> None:
    x = g.pick(ALL, RANKED)
    extent = x.shape[axis := g.axis(x.rank)]
    indices = g.integers(g.shape(g.between(0, 2)), 0, extent - 1)
    g.add(op, x, from_either_end(g, indices, extent, g.choice([I32, I64])), axis=axis)


@recipe("GatherElements Scatter ScatterElements")
def along_axis(g: Graph, op: str) -> None:
    x = g.pick(ALL, RANKED)
    extent = x.shape[axis := g.axis(x.rank)]
    shape = [g.between(min(1, n), n) if g.chance(0.3) else n for n in x.shape]
    how = reduction(g, x) if op == "ScatterElements" else None
    if op == "GatherElements" or how:
        shape[axis] = g.between(0, 6)
        indices = g.integers(shape, 0, extent - 1)
    else:
        # Without a reduction, no element may be written twice.
        shape[axis] = extent
        order = g.uniform(shape, 0, 1).argsort(axis)
        indices = order.take(np.arange(g.between(0, extent)), axis)
    indices = from_either_end(g, indices, extent, g.choice([I32, I64]))
    updates = None if op == "GatherElements" else g.like(x, indices.shape)
    g.add(op, x, indices, updates, count=1, axis=axis, **({"reduction": how} if how else {}))


@recipe("GatherND")
def gather_nd(g: Graph, op: str) -> None:
    x = g.pick(ALL, RANKED)
    batch = g.between(0, x.rank - 1) if g.opset >= 12 and g.chance() else 0
    extents = x.shape[batch : g.between(batch + 1, x.rank)]
    shape = x.shape[:batch] + g.shape(g.between(0, 2))
    indices = np.stack([g.integers(shape, 0, n - 1) for n in extents], -1)
    g.add(op, x, from_either_end(g, indices, extents, I64), batch_dims=batch)


@recipe("ScatterND")
def scatter_nd(g: Graph, op: str) -> None:
    x = g.pick(ALL, RANKED)
    extents, how = x.shape[: g.between(1, x.rank)], reduction(g, x)
    shape, places = g.shape(g.between(0, 2)), int(np.prod(extents))
    require(places and (how or np.prod(shape) <= places))
    flat = g.rng.choice(places, shape, replace=bool(how))
    indices = from_either_end(g, np.stack(np.unravel_index(flat, extents), -1), extents, I64)
    g.add(op, x, indices, g.like(x, shape + x.shape[len(extents) :]), reduction=how)


@recipe("TensorScatter")
def tensor_scatter(g: Graph, op: str) -> None:
    x, mode = g.pick(ALL, range(2, 5), empty=False), g.choice([None, "linear", "circular"])
    axis, shape = g.between(1, x.rank - 1), x.shape
    shape[axis] = g.between(1, x.shape[axis])
    last = 2 * x.shape[axis] if mode == "circular" else x.shape[axis] - shape[axis]
    starts = g.maybe(g.integers(shape[:1], 0, last), 0.8)
    g.add(op, x, g.like(x, shape), starts, axis=g.spell(axis, x.rank), mode=mode)


@recipe("OneHot")
def one_hot(g: Graph, op: str) -> None:
    indices = g.pick([I32, I64], range(4), small=True)
    require(g.opset >= 11 or (indices.array >= 0).all())
    depth = np.array(g.between(1, 6), g.choice([I64, I64, I32, F32]))
    values = g.array(g.dtype(ALL), [2], is_small=True)
    # The reference evaluator wraps an index that is out of range, and ONNX Runtime has few types.
    if not (indices.dtype == depth.dtype == I64 and values.dtype in (F32, I64)):
        depth += int(np.abs(indices.array).max(initial=0))
    g.add(op, indices, depth, values, axis=g.maybe(g.axis(indices.rank + 1)))


@recipe("TopK")
def top_k(g: Graph, op: str) -> None:
    x = g.pick(g.types(op), RANKED, exact=True)
    extent = x.shape[axis := g.axis(x.rank)]
    k = g.between(0 if g.chance(0.2) else 1, extent)
    g.add(op, x, k=k, K=[k], axis=axis, largest=g.flag(), count=2)


@recipe("NonZero")
def non_zero(g: Graph, op: str) -> None:
    g.add(op, g.pick(ALL, RANKED, exact=True))


@recipe("Compress")
def compress(g: Graph, op: str) -> None:
    x = g.pick(ALL, RANKED)
    axis = g.maybe(g.axis(x.rank), 0.7)
    extent = x.array.size if axis is None else x.shape[axis]
    g.add(op, x, g.array(BOOL, [g.choice([extent, g.between(0, extent)])]), axis=axis)


@recipe("Unique")
def unique(g: Graph, op: str) -> None:
    x = g.pick(ALL, range(1, 4), exact=True)
    if axis := g.maybe([g.axis(x.rank)]):
        # Slices are seldom equal by chance.
        x = g.add("Gather", x, g.integers([5], 0, x.shape[axis[0]] - 1), axis=axis[0])
    g.add(op, x, axis=axis[0] if axis else None, sorted=g.flag(), count=g.between(1, 4))


@recipe("NonMaxSuppression")
def suppress(g: Graph, op: str) -> None:
    batch, classes, count = g.between(1, 2), g.between(1, 3), g.choice([0, 1, 2, 5, 9, 20, 70])
    is_centred = g.flag()
    corners, sizes = (g.integers([batch, count, 2], 1, 6) for _ in range(2))
    sizes = sizes if is_centred else corners + sizes * g.choice([1, 1, -1])
    boxes = np.concatenate([corners, sizes], -1).astype(F32)
    # The scores differ, and no score or overlap equals a threshold.
    scores = g.rng.permutation(batch * classes * count).reshape(batch, classes, count) / 4 - 1
    g.add(
        op,
        boxes,
        g.input(scores.astype(F32)),
        max_output_boxes_per_class=g.maybe([g.choice([0, 1, 3, 100, 2**63 - 1])], 0.95),
        iou_threshold=g.maybe(np.array([g.choice([0.1013, 0.3713, 0.7013])], F32), 0.9),
        score_threshold=g.maybe(np.array([g.between(-2, count // 2) + 0.1], F32)),
        center_point_box=is_centred,
    )


@recipe("ReverseSequence")
def reverse_sequence(g: Graph, op: str) -> None:
    x, time = g.pick(ALL, range(2, 5)), g.between(0, 1)
    lengths = g.integers([x.shape[1 - time]], 0, x.shape[time])
    g.add(op, x, lengths, time_axis=time, batch_axis=1 - time)


@recipe("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def loss(g: Graph, op: str) -> None:
    x = g.pick(g.types(op), range(2, 5), empty=False)
    classes = x.shape[1]
    labels = g.integers(x.shape[:1] + x.shape[2:], 0, classes - 1, g.choice([I32, I64]))
    if (ignored := g.choice([None, None, 0, -100, classes])) is not None:
        labels[g.uniform(labels.shape, 0, 1) < 0.3] = ignored
    weights = g.maybe(g.uniform([classes], 0.5, 2, x.dtype))
    how = g.choice([None, "none", "sum", "mean"])
    require((labels != ignored).any() or how in ("none", "sum"))
    count = g.between(1, 2) if op == "SoftmaxCrossEntropyLoss" else 1
    g.add(op, x, labels, weights, ignore_index=ignored, reduction=how, count=count)
