#!/usr/bin/env python3
"""Compares models from ONNX Runtime's quantiser with ONNX Runtime.

Each small float model is quantised in the QDQ, QOperator and dynamic forms. A number that lies
halfway between two steps may round either way, so every case may be off by a few steps. That alone
would hide a wrong rounding mode, so most cases of each form must also agree almost exactly.
"""

from __future__ import annotations

import logging
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
from cases import all_pass, new_case, parser, run, write_data
from onnx import TensorProto, helper
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic, quantize_static
from random_models import Net, floats, ints, normal, rng

FEW_STEPS, ALMOST_EXACT, EXACT_SHARE = 4e-2, 2e-4, 0.75
TYPES = {
    "u8": QuantType.QUInt8,
    "s8": QuantType.QInt8,
    "u16": QuantType.QUInt16,
    "s16": QuantType.QInt16,
}
# Each form has pairs of types, for activations and for weights.
FORMS = {
    "qdq": ["u8-u8", "u8-s8", "s8-s8", "u16-s8", "s16-s16"],
    "qoperator": ["u8-u8", "u8-s8", "s8-s8"],
    "dynamic": ["u8-u8", "u8-s8"],
}


def weight(rows: int, columns: int) -> Any:
    return normal(rows, columns, scale=rows**-0.5)


def classifier(net: Net) -> list[str]:
    x = net("Relu", net.conv(net.input("n", 3, 11, 9), 6, 3, 3, 3))
    x = net("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2], pads=[0, 0, 1, 1])
    y = net("Clip", net.conv(x, 6, 1, 3, 3, group=6), floats(0).reshape(()), floats(2).reshape(()))
    x = net("Add", x, net.conv(y, 6, 6, 1, 1))
    pooled = net("Flatten", net("GlobalAveragePool", net.conv(x, 8, 6, 3, 3, strides=[2, 2])))
    logits = net("Gemm", pooled, weight(5, 8), normal(5), transB=1)
    return [x, logits, net("Softmax", logits)]


def branches(net: Net) -> list[str]:
    x = net.input("n", 4, 5, 7)
    left = net("LeakyRelu", net.conv(x, 3, 4, 3, 3, dilations=[2, 1], pads=[2, 1, 2, 1]), alpha=0.2)
    right = net.conv(x, 6, 2, 1, 3, group=2)
    right = net("Mul", right, net("Sigmoid", right))
    joined = net("Concat", left, right, axis=1)
    # A window with an odd number of elements has no mean that lies halfway between two steps.
    pooled = net("AveragePool", joined, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1)
    chosen = net("Where", normal(5, 7) > 0, joined, pooled)
    return [pooled, net("Mul", chosen, normal(9, 1, 1))]


def rearranging(net: Net) -> list[str]:
    x = net.conv(net("Pad", net.input("n", 2, 4, 3), ints(0, 0, 1, 0, 0, 0, 0, 2)), 4, 2, 2, 2)
    x = net("Resize", x, None, floats(1, 1, 2, 1), mode="nearest")
    first, second = net.several(2, "Split", x, ints(1, 3), axis=1)
    rows = net("Reshape", net("Transpose", second, perm=[0, 2, 3, 1]), ints(0, -1, 3))
    signal = net.conv(net("Transpose", rows, perm=[0, 2, 1]), 2, 3, 5, strides=[3])
    wide = net("ConvTranspose", first, normal(1, 2, 2, 2), normal(2), strides=[2, 2])
    return [net("Squeeze", first, ints(1)), signal, wide]


def dense(net: Net) -> list[str]:
    x = net("Relu", net("Gemm", net.input("n", 13), weight(13, 9), normal(9)))
    y = net("Gemm", x, weight(7, 9), alpha=0.5, transB=1)
    return [y, net("Softmax", net("MatMul", x, weight(9, 4)), axis=0)]


def transformer(net: Net) -> list[str]:
    tokens = net.input("n", 5, make=lambda *shape: rng.integers(0, 20, shape))
    x = net("Add", net("Gather", normal(20, 8), tokens), normal(5, 8, scale=0.3))

    def linear(x: str, inputs: int, outputs: int) -> str:
        return net("Add", net("MatMul", x, weight(inputs, outputs)), normal(outputs, scale=0.3))

    def heads(*order: int) -> str:
        return net("Transpose", net("Reshape", linear(x, 8, 8), ints(0, 0, 2, 4)), perm=order)

    scores = net("Mul", net("MatMul", heads(0, 2, 1, 3), heads(0, 2, 3, 1)), floats(0.3))
    mixed = net("MatMul", net("Softmax", scores), heads(0, 2, 1, 3))
    x = net("Add", x, net("Reshape", net("Transpose", mixed, perm=[0, 2, 1, 3]), ints(0, 0, 8)))
    x = net("LayerNormalization", x, 1 + normal(8, scale=0.2), normal(8, scale=0.2))
    return [linear(net("Relu", linear(x, 8, 12)), 12, 8)]


def lstm(net: Net, direction: str, is_complete: bool = False) -> list[str]:
    sides = 2 if direction == "bidirectional" else 1
    operands: list[Any] = [net.input(4, "n", 5)]
    operands += [normal(sides, 24, *shape, scale=0.4) for shape in [[5], [6]]]
    if is_complete:
        lengths = net.input("n", make=lambda n: np.array([4, 1, 3][:n], np.int32))
        operands += [normal(sides, 48, scale=0.3), lengths]
        operands += [net.input(sides, "n", 6), net.input(sides, "n", 6), normal(sides, 18)]
    return net.several(3, "LSTM", *operands, hidden_size=6, direction=direction)


STATIC: dict[str, Callable[[Net], list[str]]] = {
    each.__name__: each for each in [classifier, branches, rearranging, dense, transformer]
}
RECURRENT: dict[str, Callable[[Net], list[str]]] = {
    "lstm": lambda net: lstm(net, "forward"),
    "reverse_lstm": lambda net: lstm(net, "reverse", is_complete=True),
    "bidirectional_lstm": lambda net: lstm(net, "bidirectional"),
    "complete_lstm": lambda net: lstm(net, "bidirectional", is_complete=True),
}


def save_float(net: Net, outputs: Sequence[str], path: Path) -> None:
    ports = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
    for number, node in enumerate(net.nodes):
        node.name = f"{node.op_type}_{number}"
    graph = helper.make_graph(net.nodes, path.stem, net.inputs, ports, net.weights)
    opsets = [helper.make_opsetid("", net.opset)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)


def quantise(source: Path, target: Path, net: Net, form: str, types: str, channels: bool) -> None:
    activations, weights = (TYPES[name] for name in types.split("-"))
    # Without VNNI, ONNX Runtime's integer products saturate unless signed weights have 7 bits.
    is_reduced = form != "qdq" and weights == QuantType.QInt8
    settings = {"weight_type": weights, "per_channel": channels, "reduce_range": is_reduced}
    if form == "dynamic":
        quantize_dynamic(source, target, **settings)
        return
    # Calibrating with only the first feed makes some values of the second one saturate.
    feeds = iter(net.feeds[:1])
    quantize_static(
        source,
        target,
        SimpleNamespace(get_next=lambda: next(feeds, None)),
        quant_format=QuantFormat.QDQ if form == "qdq" else QuantFormat.QOperator,
        activation_type=activations,
        extra_options={
            # Before opset 21, 16 bits need the QuantizeLinear of the domain com.microsoft.
            "UseQDQContribOps": types == "u16-s8",
            # Without this, the quantiser fails on a Where in the QOperator form.
            "ForceQuantizeNoInputCheck": channels or form == "qoperator",
        },
        **settings,
    )


def write_cases(folder: Path, scratch: Path) -> Iterator[tuple[str, Path]]:
    """Yields each case with its form, and writes it unless the folder has it."""
    for name, build in (STATIC | RECURRENT).items():
        net, source = Net(17), scratch / f"{name}.onnx"
        outputs = build(net)
        for form in FORMS if name in STATIC else ["dynamic"]:
            for types, channels in ((it, each) for it in FORMS[form] for each in (False, True)):
                case = folder / f"{name}-{form}-{types}-per-{'channel' if channels else 'tensor'}"
                if not case.exists():
                    net.opset = 21 if types == "s16-s16" else 17
                    save_float(net, outputs, source)
                    with new_case(case) as unfinished:
                        quantise(source, unfinished / "model.onnx", net, form, types, channels)
                        # Each of ONNX Runtime's threads would quantise its part of an LSTM's state.
                        write_data(unfinished, net.feeds, threads=1)
                yield form, case


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--folder", type=Path, help="keeps the cases, and reuses them")
    options = arguments.parse_args()
    # The quantiser gives advice about speed for every model.
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        cases = list(write_cases(options.folder or Path(scratch), Path(scratch)))
        is_right = all_pass(options, [case for _, case in cases], {"f32": FEW_STEPS})
        options.alone = True
        for form in FORMS:
            chosen = [case for its_form, case in cases if its_form == form]
            results = run(options, chosen, "--tolerance", str(ALMOST_EXACT))
            inexact = [Path(each.case).name for each in results if each.status != "passed"]
            exact = len(chosen) - len(inexact)
            print(f"{form}: {exact} of {len(chosen)} agree to {ALMOST_EXACT:.0e}")
            if exact < EXACT_SHARE * len(chosen):
                is_right = False
                print(f"  too many do not: {', '.join(inexact)}")
    sys.exit(not is_right)


if __name__ == "__main__":
    main()
