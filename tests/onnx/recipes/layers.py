"""Recipes for products, convolutions, pooling, norms, recurrent layers and attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .draws import BOOL, F32, FLOATS, I32, I64, require
from .graph import Graph, recipe
from .oracles import Array, Value

SPATIAL = [3, 4, 4, 4, 5]


def weights(g: Graph, x: Value, *shape: int) -> Array:
    return np.asarray(g.array(x.dtype, shape) / 4, x.dtype)


def images(g: Graph, op: str, exact: bool = False) -> Value:
    """Only the batch may be empty."""
    x = g.pick(g.types(op), SPATIAL, exact=exact)
    require(all(x.shape[1:]))
    return x


def window(g: Graph, extents: Sequence[int], may_dilate: bool = True) -> dict[str, Any]:
    """A window that fits, and that has an element of the input wherever it lies."""
    kernel, dilations, pads = [], [], []
    for extent in extents:
        dilation = g.choice([1, 1, 2]) if may_dilate and extent > 2 else 1
        taps = g.between(1, 3)
        ends = g.several(2, 0, taps - 1)
        if (taps - 1) * dilation >= extent + sum(ends):
            taps, ends = 1, [0, 0]
        kernel.append(taps)
        dilations.append(dilation)
        pads.append(ends)
    settings: dict[str, Any] = {"kernel_shape": kernel, "strides": g.several(len(kernel), 1, 3)}
    if max(dilations) == 1 and g.chance(0.25):
        settings["strides"] = list(map(min, settings["strides"], kernel))
        return settings | {"auto_pad": g.choice(["SAME_UPPER", "SAME_LOWER"])}
    settings |= {"dilations": dilations} if may_dilate else {}
    return settings | {"pads": np.array(pads).T.ravel().tolist()}


def groups(g: Graph, channels: int) -> int:
    return g.choice([count for count in range(1, channels + 1) if channels % count == 0])


def right_factor(g: Graph, shape: Sequence[int]) -> list[int]:
    """The shape of the second operand of a matrix product."""
    matrix = [*g.compatible(shape[:-2]), shape[-1], *g.shape(1)]
    return matrix if g.chance(0.85) else [shape[-1]]


@recipe("MatMul")
def matmul(g: Graph, op: str) -> None:
    x = g.pick(FLOATS, range(1, 5))
    g.add(op, x, g.like(x, right_factor(g, x.shape)))


@recipe("Gemm")
def gemm(g: Graph, op: str) -> None:
    x, (columns,), flip_x, flip_y = g.pick(FLOATS, [2]), g.shape(1), g.flag(), g.flag()
    rows, inner = x.shape[:: -1 if flip_x else 1]
    y = g.like(x, [inner, columns][:: -1 if flip_y else 1])
    bias = g.like(x, g.narrower([rows, columns])) if g.opset < 11 or g.chance() else None
    g.add(op, x, y, bias, transA=flip_x, transB=flip_y, alpha=g.maybe(0.5), beta=g.maybe(-2.0))


@recipe("Einsum")
def einsum(g: Graph, op: str) -> None:
    x = g.pick([*FLOATS, I32, I64], range(1, 5), small=True)
    hidden = g.between(0, x.rank - 1) if g.chance(0.3) else None
    letters = [str(it) for it in g.rng.permutation(list("abcdeF"))]
    extents = dict(zip(letters, x.shape[hidden:] + g.several(6, 1, 4), strict=False))
    dots, batch = ("", []) if hidden is None else ("...", x.shape[:hidden])
    terms, operands = [letters[: x.rank - len(batch)]], [x]
    for _ in range(g.between(0, 2)):
        # A repeated letter takes a diagonal.
        terms.append([g.choice(letters) for _ in range(g.between(1, 3))])
        operands.append(g.like(x, batch + [extents[it] for it in terms[-1]], small=True))
    kept = [it for it in sorted({it for term in terms for it in term}) if g.chance()]
    equation = g.choice([",", ", "]).join(dots + "".join(term) for term in terms)
    result = "->" + dots + "".join(g.rng.permutation(kept)) if g.chance(0.75) else ""
    g.add(op, *operands, equation=equation + result)


@recipe("Conv")
def conv(g: Graph, op: str) -> None:
    x = images(g, op)
    settings, group = window(g, x.shape[2:]), groups(g, x.shape[1])
    filters = group * g.between(1, 3)
    w = weights(g, x, filters, x.shape[1] // group, *settings["kernel_shape"])
    g.add(op, x, w, g.maybe(weights(g, x, filters)), group=group, **settings)


@recipe("ConvTranspose")
def conv_transpose(g: Graph, op: str) -> None:
    x = images(g, op)
    settings, group, filters = window(g, x.shape[2:]), groups(g, x.shape[1]), g.between(1, 3)
    if "pads" in settings:
        settings["output_padding"] = g.maybe([g.between(0, n - 1) for n in settings["strides"]])
    w = weights(g, x, x.shape[1], filters, *settings["kernel_shape"])
    y = g.add(op, x, w, g.maybe(weights(g, x, filters * group)), group=group, **settings)
    require(all(y.shape[1:]))


@recipe("AveragePool LpPool MaxPool")
def pool(g: Graph, op: str) -> None:
    count = g.between(1, 2) if op == "MaxPool" else 1
    x = images(g, op, exact=count == 2)
    may_dilate = g.opset >= {"AveragePool": 19, "LpPool": 18, "MaxPool": 10}[op]
    settings = window(g, x.shape[2:], may_dilate)
    extras = {
        "AveragePool": {"count_include_pad": g.flag()},
        "LpPool": {"p": g.maybe(g.between(1, 3))},
        "MaxPool": {"storage_order": g.flag() if count == 2 else None},
    }
    ceil_mode = g.flag() if "pads" in settings else None
    g.add(op, x, ceil_mode=ceil_mode, count=count, **settings, **extras[op])


@recipe("GlobalAveragePool GlobalLpPool GlobalMaxPool")
def global_pool(g: Graph, op: str) -> None:
    g.add(op, images(g, op), count=1, **({"p": g.between(1, 3)} if op == "GlobalLpPool" else {}))


@recipe("MaxUnpool")
def unpool(g: Graph, op: str) -> None:
    x = g.pick(g.types(op), SPATIAL, exact=True, empty=False)
    kernel = [g.between(1, min(3, extent)) for extent in x.shape[2:]]
    pooled = g.add("MaxPool", x, kernel_shape=kernel, strides=kernel, count=2)
    indices, shape = g.results[-1], g.maybe(x.shape)
    require(shape or not np.any(np.mod(x.shape[2:], kernel)))
    g.add(op, pooled, indices, output_shape=shape, kernel_shape=kernel, strides=kernel)


@recipe("Col2Im")
def col2im(g: Graph, op: str) -> None:
    image = g.several(g.between(2, 3), 1, 5)
    settings = window(g, image)
    require("pads" in settings)
    block = np.array(settings.pop("kernel_shape"))
    padded = image + np.reshape(settings["pads"], (2, -1)).sum(0)
    places = (padded - (block - 1) * settings["dilations"] - 1) // settings["strides"] + 1
    shape = [g.between(1, 2), g.between(1, 2) * block.prod(), places.prod()]
    g.add(op, g.input(g.array(g.dtype(FLOATS), shape)), np.array(image), block, **settings)


@recipe("BatchNormalization")
def batch_norm(g: Graph, op: str) -> None:
    is_training = g.opset >= 14 and g.chance(0.3)
    x = g.pick(g.types(op), range(2, 6), empty=not is_training)
    require(x.shape[1])
    scale, bias, mean = (weights(g, x, x.shape[1]) for _ in range(3))
    variance = g.uniform(x.shape[1:2], 0.5, 2, x.dtype)
    settings = {"training_mode": 1, "momentum": g.maybe(0.75), "count": 3} if is_training else {}
    g.add(op, x, scale, bias, mean, variance, **settings | epsilon(g))


def epsilon(g: Graph) -> dict[str, Any]:
    """It is large, because the norm of equal elements is their rounding error over its root."""
    return {"epsilon": g.choice([0.01, 0.5])}


@recipe("GroupNormalization InstanceNormalization")
def channel_norm(g: Graph, op: str) -> None:
    x = images(g, op)
    settings = {"num_groups": groups(g, x.shape[1])} if op == "GroupNormalization" else {}
    g.add(op, x, weights(g, x, x.shape[1]), weights(g, x, x.shape[1]), **settings | epsilon(g))


@recipe("LayerNormalization RMSNormalization")
def layer_norm(g: Graph, op: str) -> None:
    x, is_centred = g.pick(g.types(op), range(1, 5)), op == "LayerNormalization"
    require(all(shape := x.shape[(axis := g.axis(x.rank)) :]))
    bias = g.maybe(weights(g, x, *shape)) if is_centred else None
    count = g.choice([1, 1, 3]) if is_centred else 1
    g.add(op, x, weights(g, x, *shape), bias, axis=axis, count=count, **epsilon(g))


@recipe("LRN")
def local_response_norm(g: Graph, op: str) -> None:
    x, size = g.pick(g.types(op), [4], empty=False), g.choice([1, 3, 5])
    g.add(op, x, size=size, alpha=g.maybe(0.5), beta=g.maybe(0.5), bias=g.maybe(2.0))


@recipe("LpNormalization")
def lp_norm(g: Graph, op: str) -> None:
    x = g.pick(g.types(op), range(1, 5))
    require((np.abs(x.array).sum(axis := g.axis(x.rank)) > 0.1).all())
    g.add(op, x, axis=axis, p=g.maybe(g.between(1, 2)))


@recipe("MeanVarianceNormalization")
def mean_variance_norm(g: Graph, op: str) -> None:
    x = g.pick([F32], range(1, 5), empty=False)
    axes = sorted(axis % x.rank for axis in g.axes(x.rank))
    require((x.array.std(tuple(axes)) > 0.2 * max(1, np.abs(x.array).max())).all())
    g.add(op, x, axes=axes)


@recipe("GRU LSTM RNN")
def recurrent(g: Graph, op: str) -> None:
    x, hidden = g.pick(g.types(op), [3], empty=False), g.between(1, 5)
    direction = g.choice(["forward", "reverse", "bidirectional"])
    (steps, batch, width), sides = x.shape, 2 if direction == "bidirectional" else 1
    require(steps < 10)
    rows = {"GRU": 3, "LSTM": 4, "RNN": 1}[op] * hidden
    settings: dict[str, Any] = {
        "B": g.maybe(weights(g, x, sides, 2 * rows)),
        "sequence_lens": g.maybe(g.integers([batch], 1, steps, I32)),
        "initial_h": g.maybe(weights(g, x, sides, batch, hidden)),
        "clip": g.maybe(0.75, 0.2),
        "count": g.between(1, 3 if op == "LSTM" else 2),
    }
    if op == "LSTM":
        settings["initial_c"] = g.maybe(weights(g, x, sides, batch, hidden))
        settings["P"] = g.maybe(weights(g, x, sides, 3 * hidden), 0.2)
    if op == "GRU":
        settings["linear_before_reset"] = g.flag()
    w, r = (weights(g, x, sides, rows, columns) for columns in (width, hidden))
    g.add(op, x, w, r, hidden_size=hidden, direction=direction, **settings)


@recipe("Attention")
def attention(g: Graph, op: str) -> None:
    q = g.pick(g.types(op), [3, 4], empty=False)
    heads = groups(g, q.shape[2]) if q.rank == 3 else q.shape[1]
    batch, queries = q.shape[0], q.shape[-2]
    width = q.shape[2] // heads if q.rank == 3 else q.shape[3]
    shared, keys, past = groups(g, heads), g.between(1, 6), g.choice([0, 0, 1, 3])
    widths = [width, g.between(1, 4)]
    shapes = [[keys, shared * n] if q.rank == 3 else [shared, keys, n] for n in widths]
    settings: dict[str, Any] = {"scale": g.maybe(0.25), "softcap": g.maybe(2.0, 0.3)}
    settings["is_causal"] = g.maybe(1, 0.4)
    if q.rank == 3:
        settings |= {"q_num_heads": heads, "kv_num_heads": shared}
    if past:
        settings["past_key"], settings["past_value"] = (
            weights(g, q, batch, shared, past, n) for n in widths
        )
    if g.chance():
        shape = [*g.narrower([batch, heads]), queries, past + keys]
        mask = settings["attn_mask"] = g.array(g.choice([BOOL, q.dtype]), shape)
        # Each query sees at least one key.
        mask[..., 0] = 1
    if past and g.chance(0.4):
        # ONNX Runtime shows a hidden score as the lowest float, and the reference as an infinity.
        hides = settings["is_causal"] or "attn_mask" in settings
        settings |= {"count": 4, "qk_matmul_output_mode": g.choice([0, 3] if hides else range(4))}
    elif past:
        settings["count"] = 3
    elif g.opset >= 24 and not settings["is_causal"] and g.chance(0.3):
        settings["nonpad_kv_seqlen"] = g.integers([batch], 1, keys)
    g.add(op, q, *(weights(g, q, batch, *shape) for shape in shapes), **settings)


@recipe("RotaryEmbedding")
def rotary_embedding(g: Graph, op: str) -> None:
    x = g.pick(g.types(op), [3, 4], empty=False)
    x = g.add("Concat", x, g.like(x, x.shape), axis=-1) if x.shape[-1] % 2 else x
    heads = groups(g, x.shape[2] // 2) if x.rank == 3 else None
    pairs, tokens = x.shape[-1] // (heads or 1) // 2, [x.shape[0], x.shape[-2]]
    rotated = g.maybe(2 * g.between(1, pairs))
    positions = g.maybe(g.integers(tokens, 0, tokens[1] + 1))
    rows = tokens if positions is None else [tokens[1] + 2]
    cos, sin = (weights(g, x, *rows, rotated // 2 if rotated else pairs) for _ in range(2))
    settings: dict[str, Any] = {"num_heads": heads, "rotary_embedding_dim": rotated}
    g.add(op, x, cos, sin, positions, interleaved=g.flag(), **settings)
