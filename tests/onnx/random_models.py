#!/usr/bin/env python3
"""Compares small models that have random weights with ONNX Runtime.

ONNX's backend tests have one node each, and weights so uniform that they pass even with gates in
the wrong order. These models cover the patterns that the optimiser rewrites and every form of
recurrent node, each with two sets of shapes.
"""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from cases import check, parser, write_data
from onnx import TensorProto, helper, numpy_helper

Array = np.ndarray[Any, Any]
Operand = str | Array | None
rng = np.random.default_rng(0)
VIEW_MODELS = 8


def normal(*shape: int, scale: float = 1.0) -> Array:
    return np.asarray(scale * rng.standard_normal(shape), np.float32)


def ints(*values: int) -> Array:
    return np.array(values, np.int64)


def floats(*values: float) -> Array:
    return np.array(values, np.float32)


class Net:
    """Builds a model. The symbolic dimension n is 2 in its first run, and 3 in its second."""

    def __init__(self, opset: int = 19) -> None:
        self.opset = opset
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.feeds: list[dict[str, Array]] = [{}, {}]

    def input(self, *shape: int | str, make: Callable[..., Array] = normal) -> str:
        name = f"x{len(self.inputs)}"
        for n, feed in enumerate(self.feeds, 2):
            feed[name] = make(*(n if extent == "n" else extent for extent in shape))
        element = helper.np_dtype_to_tensor_dtype(self.feeds[0][name].dtype)
        self.inputs.append(helper.make_tensor_value_info(name, element, shape))
        return name

    def several(self, count: int, op: str, *operands: Operand, **attributes: Any) -> list[str]:
        inputs = [self.name(operand) for operand in operands]
        outputs = [f"v{len(self.nodes)}_{index}" for index in range(count)]
        self.nodes.append(helper.make_node(op, inputs, outputs, **attributes))
        return outputs

    def __call__(self, op: str, *operands: Operand, **attributes: Any) -> str:
        return self.several(1, op, *operands, **attributes)[0]

    def name(self, operand: Operand) -> str:
        if operand is None or isinstance(operand, str):
            return operand or ""
        self.weights.append(numpy_helper.from_array(operand, f"w{len(self.weights)}"))
        return str(self.weights[-1].name)

    def conv(self, x: str, filters: int, channels: int, *kernel: int, **attributes: Any) -> str:
        weight = normal(filters, channels, *kernel, scale=(channels * np.prod(kernel)) ** -0.5)
        if "auto_pad" not in attributes:
            attributes.setdefault("pads", [taps // 2 for taps in kernel] * 2)
        return self("Conv", x, weight, normal(filters, scale=0.3), **attributes)

    def norm(self, x: str, channels: int) -> str:
        scale, bias, mean, root = (normal(channels, scale=0.3) for _ in range(4))
        return self("BatchNormalization", x, scale + 1, bias, mean, root**2 + 0.5)

    def block(self, x: str, filters: int, channels: int, *kernel: int, **attributes: Any) -> str:
        return self(
            "Relu", self.norm(self.conv(x, filters, channels, *kernel, **attributes), filters)
        )

    def save(self, folder: Path, outputs: Sequence[str]) -> None:
        ports = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph(self.nodes, folder.name, self.inputs, ports, self.weights)
        opsets = [helper.make_opsetid("", self.opset)]
        folder.mkdir()
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights")
        write_data(folder, self.feeds)


Case = tuple[str, Net, Sequence[str]]


def recurrent() -> Iterator[Case]:
    custom = {"activation_alpha": [0.3, 0.7], "activation_beta": [0.4]}
    forms: list[tuple[str, dict[str, Any]]] = [
        ("LSTM", {}),
        ("LSTM", {"clip": 0.6, "peepholes": True}),
        ("LSTM", {"input_forget": 1}),
        ("LSTM", {"activations": ["HardSigmoid", "Elu", "Softsign"], **custom}),
        ("GRU", {"linear_before_reset": 1}),
        ("GRU", {"linear_before_reset": 0}),
        ("GRU", {"linear_before_reset": 1, "clip": 0.8}),
        ("RNN", {}),
        ("RNN", {"activations": ["Relu"]}),
        ("RNN", {"activations": ["LeakyRelu"], "activation_alpha": [0.2]}),
    ]
    directions = ["forward", "reverse", "bidirectional"]
    for (number, (op, form)), direction, full in itertools.product(
        enumerate(forms), directions, [False, True]
    ):
        net, count, hidden = Net(), 1 + (direction == "bidirectional"), 8
        rows, states = hidden * {"LSTM": 4, "GRU": 3, "RNN": 1}[op], 1 + (op == "LSTM")
        attributes = {key: it * count if isinstance(it, list) else it for key, it in form.items()}
        operands: list[Operand] = [net.input(5, "n", 6)]
        operands += [normal(count, rows, columns, scale=0.3) for columns in (6, hidden)]
        if full:
            lengths = net.input("n", make=lambda n: np.array([3, 5, 0][:n], np.int32))
            operands += [normal(count, 2 * rows, scale=0.3), lengths]
            operands += [net.input(count, "n", hidden) for _ in range(states)]
        if attributes.pop("peepholes", False) and full:
            operands.append(normal(count, 3 * hidden, scale=0.5))
        attributes |= {"hidden_size": hidden, "direction": direction}
        name = f"{op}{number}-{direction}{'-ragged' * full}"
        yield name, net, net.several(1 + states, op, *operands, **attributes)


def residual() -> Iterator[Case]:
    net = Net()
    x = net.block(net.input("n", 3, 17, 15), 16, 3, 7, 7, strides=[2, 2])
    x = net("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    x = net("Relu", net("Add", x, net.norm(net.conv(net.block(x, 16, 16, 3, 3), 16, 16, 3, 3), 16)))
    deep = net.norm(net.conv(net.block(x, 8, 16, 1, 1), 24, 8, 3, 3), 24)
    x = net("Relu", net("Add", net.norm(net.conv(x, 24, 16, 1, 1), 24), deep))
    pooled = net("Flatten", net("GlobalAveragePool", x))
    yield "residual", net, [net("Gemm", pooled, normal(10, 24), normal(10), transB=1), x]

    net = Net()
    y = net.conv(net.input("n", 8, 5, 5), 8, 8, 3, 3)
    twice = net.conv(y, 8, 8, 1, 1)
    scaled = net("Sub", net("Div", net.conv(y, 8, 8, 1, 1), floats(2.0)), normal(8, 1, 1))
    late = net("Mul", net("Add", net.conv(y, 8, 8, 3, 3), y), normal(1, 8, 1, 1))
    by_column = net("Mul", net.conv(y, 8, 8, 1, 1), normal(5))
    after_relu = net.norm(net("Relu", net.conv(y, 8, 8, 1, 1)), 8)
    flipped = net("Sub", normal(8, 1, 1), net.conv(y, 8, 8, 1, 1))
    outputs = [y, net("Relu", y), net("Add", twice, twice), scaled, late, by_column, after_relu]
    yield "unfoldable", net, [*outputs, flipped]


def branching() -> Iterator[Case]:
    net = Net()
    x = net.block(net.input("n", 3, 9, 9), 40, 3, 3, 3)
    for _ in range(2):
        pooled = net("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4)
        narrow = net.block(x, 8, 40, 1, 1)
        pair = net("Concat", net.block(narrow, 8, 8, 1, 3), net.block(narrow, 8, 8, 3, 1), axis=1)
        parts = [net.block(x, 8, 40, 1, 1), net.block(net.block(x, 16, 40, 1, 1), 8, 16, 3, 3)]
        x = net("Concat", *parts, pair, net.block(pooled, 8, 40, 1, 1), axis=1)
    yield "inception", net, [x, parts[0]]

    net = Net()
    x = net.input("n", 5, 6, 6)
    for channels in (5, 8, 11):
        x = net(
            "Concat", x, net.conv(net("Relu", net.norm(x, channels)), 3, channels, 3, 3), axis=1
        )
    yield "dense", net, [x]

    net = Net()
    a = net.conv(net.input("n", 8, 40, 20), 8, 8, 1, 1)
    b = net("Slice", a, ints(0, 1), ints(40, 20), ints(2, 3), ints(1, 2))
    c = net("Tanh", net("Concat", b, b, axis=3))
    rows = net("Concat", c, a, normal(1, 8, 40, 20), axis=0)
    yield "views-of-parts", net, [net("Concat", a, c, a, axis=1), rows]


def mobile() -> Iterator[Case]:
    net = Net()
    x = net(
        "HardSwish",
        net.conv(net.input("n", 3, 12, 12), 16, 3, 3, 3, auto_pad="SAME_UPPER", strides=[2, 2]),
    )
    y = net(
        "Clip",
        net.norm(net.conv(x, 16, 1, 3, 3, group=16), 16),
        floats(0)[0, ...],
        floats(1)[0, ...],
    )
    gate = net("HardSigmoid", net.conv(net("ReduceMean", y, ints(2, 3)), 16, 16, 1, 1))
    y = net(
        "PRelu",
        net.conv(net("Mul", y, gate), 16, 4, 3, 3, group=4, dilations=[2, 1], pads=[2, 1, 2, 1]),
        normal(16, 1, 1),
    )
    first, second = net.several(2, "Split", net("Add", x, y), axis=1, num_outputs=2)
    joined = net("Concat", first, net("Mish", net.conv(second, 8, 8, 1, 1)), axis=1)
    shuffled = net("Transpose", net("Reshape", joined, ints(0, 2, 8, 6, 6)), perm=[0, 2, 1, 3, 4])
    yield "mobile", net, [net.conv(net("Reshape", shuffled, ints(-1, 16, 6, 6)), 4, 16, 1, 1)]

    net = Net(13)
    x = net("Transpose", net.input("n", 7, 7, 3), perm=[0, 3, 1, 2])
    x = net("LRN", net.block(x, 8, 3, 2, 2, auto_pad="SAME_LOWER"), size=3, alpha=0.5)
    x = net("AveragePool", x, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 0, 1], ceil_mode=1)
    yield "channels-last-input", net, [net("Softmax", net("Transpose", x, perm=[0, 2, 3, 1]))]


def epilogues() -> Iterator[Case]:
    """Element-wise chains after each kind of layer. A last layer keeps the output's cast apart."""

    def chains(net: Net, x: str, layer: Callable[[], str], *channels: int) -> list[str]:
        def gelu(y: str) -> str:
            gate = net("Add", net("Erf", net("Div", y, floats(2**0.5))), floats(1))
            return net("Mul", net("Mul", y, gate), floats(0.5))

        forms: list[Callable[[str], str]] = [
            gelu,
            lambda y: net("Mul", y, net("Sigmoid", y)),
            lambda y: net("Add", net("Mul", net("HardSwish", y), floats(0.7)), floats(0.2)),
            lambda y: net("Clip", y, floats(-0.5)[0, ...], floats(1)[0, ...]),
            lambda y: net("PRelu", y, normal(*channels)),
            lambda y: net("Add", x, net("Mul", net("Relu", y), normal(*channels))),
            lambda y: net("Sub", x, net("LeakyRelu", net("Add", y, x))),
        ]
        return [form(layer()) for form in forms]

    def convolution(groups: int) -> Case:
        net = Net()
        x = net.input("n", 16, 7, 5)
        # Each convolution gets an input of its own, so that none are merged as siblings.
        results = chains(
            net, x, lambda: net.conv(net("Tanh", x), 16, 16 // groups, 3, 3, group=groups), 16, 1, 1
        )
        joined = net("Concat", x, *results, axis=1)
        return f"epilogues-conv-{groups}", net, [net.conv(joined, 8, 128, 1, 1), *results[:2]]

    def product(op: str, *rows: int | str) -> Case:
        net = Net()
        x = net.input(*rows, 16)
        bias = [normal(16)] if op == "Gemm" else []
        results = chains(net, x, lambda: net(op, x, normal(16, 16, scale=0.25), *bias), 16)
        outputs = [net("MatMul", result, normal(16, 4)) for result in results]
        return f"epilogues-{op}-{'x'.join(map(str, rows))}", net, outputs

    yield from [convolution(1), convolution(16)]
    yield from [product("Gemm", "n"), product("Gemm", 40), product("MatMul", "n", 5)]


def transformers() -> Iterator[Case]:
    """Attention and norms in the forms that exporters write."""

    def linear(net: Net, x: str, inputs: int, outputs: int) -> str:
        product = net("MatMul", x, normal(inputs, outputs, scale=inputs**-0.5))
        return net("Add", product, normal(outputs, scale=0.3))

    def spelled_norm(net: Net, x: str, axes: Array, centred: bool, *weight: int) -> str:
        x = net("Sub", x, net("ReduceMean", x, axes)) if centred else x
        square = net("ReduceMean", net("Pow", x, floats(2)), axes)
        root = net("Sqrt", net("Add", square, floats(0.01)))
        y = net("Div", x, root) if centred else net("Mul", net("Reciprocal", root), x)
        return net("Add", net("Mul", y, normal(*weight)), normal(*weight))

    def heads(net: Net, x: str, *order: int) -> str:
        return net(
            "Transpose", net("Reshape", linear(net, x, 16, 16), ints(0, 0, 2, 8)), perm=order
        )

    def guarded(net: Net, scores: str, keep: str) -> str:
        weights = net("Softmax", net("Add", scores, net("Where", keep, floats(0), floats(-np.inf))))
        return net("Where", net("IsNaN", weights), floats(0), weights)

    def causal(net: Net, scores: str, _: str) -> str:
        mask = net("Trilu", np.full((7, 7), -np.inf, np.float32), ints(1)[0, ...])
        return net("Softmax", net("Add", scores, mask))

    forms: dict[str, Callable[[Net, str, str], str]] = {
        "bias": lambda net, s, _: net(
            "Softmax", net("Mul", net("Add", s, normal(2, 7, 7)), floats(2))
        ),
        "fill": lambda net, s, keep: net("Softmax", net("Where", keep, s, floats(-1e4))),
        "mild-fill": lambda net, s, keep: net("Softmax", net("Where", keep, s, floats(-1))),
        "guarded": guarded,
        "causal": causal,
    }
    for number, (name, weights) in enumerate(forms.items()):
        net = Net()
        x = net.input("n", 7, 16)
        # The first query of each item sees no key.
        keep = net.input(
            "n", 1, 7, 7, make=lambda *shape: (normal(*shape) > 0) & (np.arange(7)[:, None] > 0)
        )
        y = spelled_norm(net, x, ints(-1), number % 2 == 0, 16)
        queries = net("Mul", heads(net, y, 0, 2, 1, 3), floats(0.2))
        scores = net("MatMul", queries, heads(net, y, 0, 2, 3, 1))
        y = net("MatMul", weights(net, scores, keep), heads(net, y, 0, 2, 1, 3))
        y = net("Reshape", net("Transpose", y, perm=[0, 2, 1, 3]), ints(0, 0, 16))
        y = net("LayerNormalization", net("Add", x, linear(net, y, 16, 16)), normal(16))
        gated = net("Mul", net("Sigmoid", linear(net, y, 16, 24)), linear(net, y, 16, 24))
        yield f"attention-{name}", net, [linear(net, gated, 24, 5)]

    net = Net()
    x = net.conv(net.input("n", 3, 16, 24), 16, 3, 4, 4, strides=[4, 4], pads=[0] * 4)
    x = spelled_norm(net, x, ints(1), True, 16, 1, 1)
    y = net("Transpose", net.conv(x, 16, 1, 5, 5, group=16), perm=[0, 2, 3, 1])
    y = linear(
        net, net("Tanh", linear(net, spelled_norm(net, y, ints(3), True, 16), 16, 40)), 40, 16
    )
    x = net("Add", x, net("Mul", net("Transpose", y, perm=[0, 3, 1, 2]), normal(16, 1, 1)))
    y = spelled_norm(net, net("Reshape", x, ints(0, 4, -1)), ints(2), True, 4, 1)
    y = net("Relu", net("Reshape", y, net("Shape", x)))
    y = net.conv(net("Pad", y, ints(0, 0, 2, 1, 0, 0, 0, 1)), 16, 16, 3, 3, pads=[0] * 4)
    y = net(
        "Pad", net("DepthToSpace", y, blocksize=2), ints(0, 0, 1, 1, 0, 0, 1, 1), mode="reflect"
    )
    yield "convnext", net, [net.conv(y, 4, 4, 3, 3)]


def views() -> Iterator[Case]:
    """Random chains of reshapes, transposes and slices between layers and element-wise work."""

    def factored(size: int) -> list[int]:
        shape = [1] * int(rng.integers(2, 6))
        for prime in (2, 3):
            while size % prime == 0:
                shape[rng.integers(len(shape))] *= prime
                size //= prime
        return [size * shape[0], *shape[1:]]

    def step(net: Net, x: str, shape: list[int]) -> tuple[str, list[int]]:
        axis, rank = int(rng.integers(len(shape))), len(shape)
        part = [int(rng.choice([1, extent])) for extent in shape[axis:]]
        new = list(shape)
        others = ["slice", "join", "swap", "add", "add", "norm", "length", "layer", "layers"]
        match rng.choice(["reshape", "transpose"] * 3 + others):
            case "reshape":
                new = factored(int(np.prod(shape)))
                return net("Reshape", x, ints(*new)), new
            case "transpose":
                order = rng.permutation(rank).tolist()
                return net("Transpose", x, perm=order), [shape[axis] for axis in order]
            case "slice":
                start, stride = int(rng.integers(shape[axis]) // 2), int(rng.integers(1, 3))
                new[axis] = len(range(start, shape[axis], stride))
                return net("Slice", x, ints(start), ints(9999), ints(axis), ints(stride)), new
            case "join":
                new[axis] *= 2
                first = net("Sin", x) if rng.integers(2) else x
                return net("Concat", first, net("Cos", x), axis=axis), new
            case "swap":
                head = net("Slice", x, ints(0), ints(1), ints(axis))
                tail = net("Slice", x, ints(1), ints(9999), ints(axis))
                return net("Concat", net("Neg", tail), head, axis=axis), new
            case "length":
                return net("Div", x, net("Add", net("ReduceL2", x, ints(axis)), floats(1))), new
            case "layers" if rank > 2:
                new[1] = 11
                parts = [net.conv(x, filters, shape[1], *[1] * (rank - 2)) for filters in (8, 3)]
                return net("Concat", *parts, axis=1), new
            case "add":
                other = net.input(*part) if rng.integers(2) else normal(*part)
                y = net(str(rng.choice(["Add", "Mul"])), x, other)
                return (net("Tanh", y) if rng.integers(2) else y), new
            case "norm":
                # Without a bias, a row of one element would give only zeros to compare with.
                scale, bias = normal(2, *shape[axis:])
                return net("LayerNormalization", x, scale, bias, axis=axis, epsilon=0.5), new
            case _ if rank > 2 and rng.integers(2):
                new[1] = 8
                return net.conv(x, 8, shape[1], *[1] * (rank - 2)), new
            case _:
                new[-1] = 8
                return net("MatMul", x, normal(shape[-1], 8, scale=shape[-1] ** -0.5)), new

    for number in range(VIEW_MODELS):
        net, outputs = Net(), []
        for _ in range(8):
            shape = factored(144)
            x = net.input(*shape)
            for _ in range(12):
                x, shape = step(net, x, shape)
            outputs.append(x)
        yield f"views-{number}", net, outputs


def upsampling() -> Iterator[Case]:
    net = Net()
    x = net.block(net.input("n", 3, 6, 5), 8, 3, 3, 3)
    settings: list[dict[str, Any]] = [
        {"strides": [2, 2], "pads": [1, 0, 0, 1], "output_padding": [1, 0]},
        {"strides": [2, 3], "dilations": [2, 1], "group": 2},
        {"strides": [2, 2], "auto_pad": "SAME_UPPER"},
        {"strides": [3, 2], "output_shape": [17, 10]},
    ]
    outputs = []
    for each in settings:
        filters = 4 * each.get("group", 1)
        y = net("ConvTranspose", x, normal(8, 4, 3, 3, scale=0.2), normal(filters), **each)
        outputs.append(net("Relu", net.norm(y, filters)))
    yield "transposed", net, outputs

    mappings = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    for mode in ["nearest", "linear", "cubic"]:
        net, outputs = Net(), []
        x = net.conv(net.input("n", 3, 6, 8), 8, 3, 1, 1)
        for mapping in mappings:
            attributes = {"mode": mode, "coordinate_transformation_mode": mapping}
            sizes = net("Concat", net("Shape", x, end=2), ints(11, 5), axis=0)
            outputs.append(net("Resize", x, None, floats(1, 1, 2, 0.5), **attributes))
            outputs.append(net("Resize", x, None, None, sizes, **attributes))
        yield f"resize-{mode}", net, outputs


def precision() -> Iterator[Case]:
    """Values that must not be rounded, or must be rounded exactly as in ONNX Runtime."""
    net = Net()
    x = net.input("n", 1, 300, 300)
    size = net("CastLike", net("Size", x), x)
    table = net.conv(net.name(normal(1, 2, 3, 3)), 2, 2, 1, 1)
    edge = np.array([[0, 0, 0, 255, 255, 255]], np.uint8)
    overshot = net("Resize", edge, None, floats(1, 2), mode="cubic", antialias=1)
    floored = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    outputs = [
        net("Mul", net("Div", x, size), floats(1000)),
        net("Resize", table, None, floats(1, 1, 2, 2), mode="linear"),
        net("Cast", net("Gather", overshot, ints(0, 3, 4, 7, 8), axis=1), to=TensorProto.FLOAT),
        net("Resize", x, None, floats(1, 1, 1.2, 1.2), **floored),
    ]
    yield "precision", net, outputs


def old_opsets() -> Iterator[Case]:
    for opset in (7, 9, 10, 11, 12):
        net = Net(opset)
        x = net.input("n", 4, 5, 6)
        outputs = [net("Softmax", x), net("LogSoftmax", x, axis=2)]
        outputs.append(net("Unsqueeze", net("ReduceSum", x, axes=[1], keepdims=0), axes=[0, 3]))
        outputs += net.several(2, "Split", x, axis=2, split=[1, 4])
        if opset < 11:
            outputs.append(net("Clip", x, min=-0.5))
            outputs.append(net("Pad", x, pads=[0, 0, 1, 2, 0, 0, 3, -1], value=1.5))
        if opset < 10:
            outputs.append(net("Slice", x, starts=[1, -3], ends=[3, 99], axes=[1, 3]))
        for mode in ["nearest", "linear"]:
            if opset == 7:
                outputs.append(net("Upsample", x, scales=[1.0, 1.0, 2.0, 1.5], mode=mode))
            elif opset < 11:
                op, last = ("Upsample", 1.5) if opset == 9 else ("Resize", 0.6)
                outputs.append(net(op, x, floats(1, 1, 2, last), mode=mode))
        yield f"opset-{opset}", net, outputs


def sequences() -> Iterator[Case]:
    net = Net()
    x = net.block(net.input("n", 1, 8, 12), 8, 1, 3, 3)
    x = net("MaxPool", x, kernel_shape=[2, 2], strides=[2, 1], dilations=[2, 1], pads=[0, 0, 1, 1])
    batch = net("Unsqueeze", net("Gather", net("Shape", x), ints(0)[0, ...]), ints(0))
    x = net(
        "Transpose", net("Reshape", x, net("Concat", batch, ints(-1, 12), axis=0)), perm=[2, 0, 1]
    )
    start = net("Expand", normal(2, 1, 8), net("Concat", ints(2), batch, ints(8), axis=0))
    weights = [normal(2, 32, 32, scale=0.2), normal(2, 32, 8, scale=0.3), normal(2, 64)]
    y = net("LSTM", x, *weights, None, start, start, hidden_size=8, direction="bidirectional")
    y = net("Reshape", net("Transpose", y, perm=[2, 0, 1, 3]), ints(0, 0, -1))
    yield "ocr", net, [net("LogSoftmax", net("Add", net("MatMul", y, normal(16, 7)), normal(7)))]

    net = Net(21)
    tokens = net.input("n", 9, make=lambda *shape: rng.integers(-300, 300, shape))
    x = net("Transpose", net("Gather", normal(300, 16), tokens), perm=[0, 2, 1])
    x = net.conv(net("Pad", x, ints(2, 2), None, ints(-1), mode="reflect"), 16, 16, 5, pads=[0, 0])
    x = net("GroupNormalization", net("Gelu", x), normal(16), normal(16), num_groups=4)
    x = net("InstanceNormalization", net("Mul", x, floats(300)), normal(16), normal(16))
    y = net("LayerNormalization", net("Transpose", x, perm=[0, 2, 1]), normal(16), normal(16))
    scores = net("Softmax", net("Mul", net("MatMul", y, x), floats(0.05)))
    mask = net("Unsqueeze", net("Less", net("Mod", tokens, ints(7)), ints(4)), ints(2))
    yield "speech", net, [net("Where", mask, net("MatMul", scores, y), floats(-1))]

    net = Net()
    x = total = net.input("n", 3, 4, 5, 4)
    for _ in range(40):
        total = net("Add", net("Tanh", net("Mul", total, floats(0.7))), normal(4, 1, 4, scale=0.5))
    y = net("AveragePool", net.block(x, 8, 3, 3, 3, 3), kernel_shape=[2, 2, 2], count_include_pad=1)
    yield "long-run-and-volume", net, [total, y]

    net = Net()
    x = net.input("n", 6)
    branches = {}
    for name, shape in [("then_branch", ints(3, 4)), ("else_branch", ints(9, 2))]:
        node = helper.make_node("Reshape", [x, net.name(shape)], [name])
        port = helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
        branches[name] = helper.make_graph([node], name, [], [port])
    yield "branches", net, [net("If", net("Equal", net("Size", x), ints(12)), **branches)]


def main() -> None:
    options = parser(__doc__).parse_args()
    families = [recurrent, residual, branching, mobile, upsampling]
    families += [precision, old_opsets, sequences, epilogues, transformers, views]
    with tempfile.TemporaryDirectory() as folder:
        for name, net, outputs in (case for family in families for case in family()):
            net.save(Path(folder, name), outputs)
        check(options, sorted(Path(folder).iterdir()), {"f32": 2e-5, "f16": 1e-2, "bf16": 8e-2})


if __name__ == "__main__":
    main()
