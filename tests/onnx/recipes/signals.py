"""Recipes for Fourier transforms, their windows, and operators that sample images."""

from __future__ import annotations

import numpy as np

from .draws import F32, F64, I32, I64, element, require
from .graph import Graph, recipe
from .oracles import Value


def signal(g: Graph, ranks: range, is_complex: bool) -> Value:
    """A tensor whose last axis has a real part, and perhaps an imaginary one."""
    x = g.pick([F32, F64], ranks, empty=False)
    require(x.array.size < 400)
    x = g.add("Unsqueeze", x, axes=[-1])
    return g.add("Concat", x, g.like(x, x.shape), axis=-1) if is_complex else x


@recipe("DFT")
def dft(g: Graph, op: str) -> None:
    is_complex = g.chance()
    x, inverse = signal(g, range(2, 4), is_complex), g.flag()
    axis = g.maybe(g.spell(g.between(1, x.rank - 2), x.rank), 0.8)
    onesided = None if is_complex or inverse else g.flag()
    g.add(op, x, dft_length=g.maybe(g.between(1, 9)), axis=axis, inverse=inverse, onesided=onesided)


@recipe("STFT")
def stft(g: Graph, op: str) -> None:
    is_complex = g.chance(0.3)
    x = signal(g, range(2, 3), is_complex)
    length = g.between(1, min(16, x.shape[1]))
    window = g.maybe(g.array(x.dtype, [length]))
    g.add(
        op,
        x,
        frame_step=g.between(1, 4),
        window=window,
        frame_length=length if window is None else g.maybe(length),
        onesided=0 if is_complex else g.flag(),
    )


@recipe("BlackmanWindow HammingWindow HannWindow")
def window(g: Graph, op: str) -> None:
    size = np.array(g.between(2, 20), g.choice([I32, I64]))
    g.add(op, size, periodic=g.flag(), output_datatype=g.maybe(element(g.choice([F32, F64]))))


@recipe("MelWeightMatrix")
def mel_weights(g: Graph, op: str) -> None:
    dtype = g.choice([I32, I64])
    sizes = [g.between(1, 8), g.choice([8, 15, 16, 64]), g.choice([8000, 16000])]
    edges = [g.uniform([], 10, 400), g.uniform([], 2000, 3500)]
    output = g.maybe(element(g.choice([F32, F64])))
    g.add(op, *(np.array(it, dtype) for it in sizes), *edges, output_datatype=output)


@recipe("GridSample")
def grid_sample(g: Graph, op: str) -> None:
    x = g.pick([F32, F64], [4, 4, 5] if g.opset >= 20 else [4], empty=False)
    prefix = "" if g.opset >= 20 else "bi"
    mode = g.choice([None, "nearest", f"{prefix}linear"] + [f"{prefix}cubic"] * (x.rank == 4))
    shape = [x.shape[0], *g.several(x.rank - 2, 1, 3), x.rank - 2]
    padding = g.choice([None, "zeros", "border", "reflection"])
    require(x.array.size < 300)
    grid = g.uniform(shape, -1.6, 1.6, x.dtype)
    g.add(op, x, grid, mode=mode, padding_mode=padding, align_corners=g.flag())


@recipe("AffineGrid")
def affine_grid(g: Graph, op: str) -> None:
    batch, axes = g.between(1, 3), g.between(2, 3)
    theta = g.array(g.dtype(g.types(op)), [batch, axes, axes + 1])
    g.add(op, theta, size=[batch, 2, *g.several(axes, 2, 5)], align_corners=g.flag())


@recipe("RoiAlign")
def roi_align(g: Graph, op: str) -> None:
    x, count = g.pick([F32, F64], [4], empty=False), g.between(0, 4)
    require(x.shape[1] < 10)
    scale = g.choice([1.0, 0.5])
    corners = np.sort(g.uniform([count, 2, 2], -0.2, 1.2), 1) * x.shape[:1:-1] / scale
    g.add(
        op,
        x,
        corners.reshape(count, 4).astype(x.dtype),
        g.integers([count], 0, x.shape[0] - 1),
        mode=g.choice([None, "avg", "max"]),
        output_height=g.between(1, 3),
        output_width=g.between(1, 3),
        sampling_ratio=g.between(0, 2),
        spatial_scale=scale,
        coordinate_transformation_mode=g.choice([None, "half_pixel", "output_half_pixel"]),
    )
