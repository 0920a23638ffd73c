#!/usr/bin/env python3
"""Loads and runs damaged models under a cap on memory and time. None may panic, crash or hang.

The models are the random graphs of random_graphs.py, with their subgraphs and functions. Each is
changed in a few places, mostly in its structure so that it still decodes, and sometimes bytewise.
"""

from __future__ import annotations

import argparse
import random
import resource
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from cases import command, parser
from google.protobuf.message import Message
from random_graphs import write_cases

DATA_LIMIT = 2 << 30
POOL_MEBIBYTES = 64
SECONDS_FOR_A_RUN = 2
SECONDS_FOR_A_GROUP = 120
GROUP = 50
INTEGERS = [0, 1, 2, 3, 4, 7, 9, 64, 1000, 65_537, 2**20, 2**31 - 1, 2**31, 2**40, 2**62, 2**63 - 1]
FLOATS = [0.0, 1e-30, 0.5, 1.0, 1e6, 1e30, float("inf"), float("nan")]
INTEGER_BYTES: dict[int, int] = {onnx.TensorProto.INT32: 4, onnx.TensorProto.INT64: 8}


def parts_of(message: Message) -> Iterator[Any]:
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if isinstance(value, Message) else value:
                yield from parts_of(inner)


def integer(rng: random.Random) -> int:
    return rng.choice([1, 1, -1]) * rng.choice(INTEGERS)


def change_list(rng: random.Random, entries: Any, new: Any) -> None:
    at, action = rng.randint(0, len(entries)), rng.choice(["replace", "replace", "insert", "drop"])
    if action != "insert":
        del entries[at : at + 1]
    if action != "drop":
        entries.insert(min(at, len(entries)), new)


def change_node(rng: random.Random, node: onnx.NodeProto, nodes: list[onnx.NodeProto]) -> None:
    other = rng.choice(nodes)
    names = ["", *other.input, *other.output]
    match rng.randrange(6):
        case 0:
            node.op_type, node.domain = other.op_type, other.domain
        case 1:
            node.op_type = rng.choice(onnx.defs.get_all_schemas()).name
        case 2:
            change_list(rng, node.output, f"new{rng.random()}")
        case 3 if other.attribute:
            change_list(rng, node.attribute, rng.choice(other.attribute))
        case _:
            change_list(rng, node.input, rng.choice(names))


def change_tensor(rng: random.Random, tensor: onnx.TensorProto) -> None:
    size = INTEGER_BYTES.get(tensor.data_type)
    if size and tensor.raw_data and rng.random() < 0.7:
        at = size * rng.randrange(max(len(tensor.raw_data) // size, 1))
        new = integer(rng).to_bytes(8, "little", signed=True)[:size]
        tensor.raw_data = tensor.raw_data[:at] + new + tensor.raw_data[at + size :]
    elif rng.random() < 0.7:
        change_list(rng, tensor.dims, 1)
        rng.shuffle(tensor.dims)
    else:
        tensor.dims[:] = [rng.choice([0, abs(integer(rng))]), 0, *tensor.dims[2:]]
        tensor.raw_data, tensor.data_type = b"", rng.randint(1, 13)


def change(rng: random.Random, model: onnx.ModelProto) -> None:
    parts = list(parts_of(model))
    kinds = (onnx.NodeProto, onnx.AttributeProto, onnx.TensorProto, onnx.GraphProto)
    nodes = [part for part in parts if isinstance(part, onnx.NodeProto)]
    match rng.choice([part for part in parts if isinstance(part, kinds)]):
        case onnx.NodeProto() as node:
            change_node(rng, node, nodes)
        case onnx.TensorProto() as tensor:
            change_tensor(rng, tensor)
        case onnx.AttributeProto() as attribute:
            attribute.i, attribute.f = integer(rng), rng.choice([1, -1]) * rng.choice(FLOATS)
            change_list(rng, attribute.ints, integer(rng))
        case onnx.GraphProto() as graph if graph.output:
            change_list(rng, rng.choice([graph.input, graph.output]), rng.choice(graph.output))


def damaged(rng: random.Random, source: Path) -> bytes:
    model = onnx.load(source)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        change(rng, model)
    if rng.random() < 0.1:
        model.opset_import[0].version = rng.randint(5, 27)
    data = bytearray(model.SerializeToString())
    for _ in range(rng.choice([0] * 9 + [3])):
        data[rng.randrange(len(data))] = rng.randrange(256)
    return bytes(data)


def outcomes(options: argparse.Namespace, cases: list[Path]) -> list[str]:
    """What became of each case. A group that goes wrong is halved until the case is found."""
    limits = ["--mebibytes", str(POOL_MEBIBYTES), "--seconds", str(SECONDS_FOR_A_RUN), "--alone"]
    dtype = "f16" if int(cases[0].name) // GROUP % 3 == 0 else "f32"
    try:
        done = subprocess.run(
            [*command(options), *limits, "--dtype", dtype, *cases],
            capture_output=True,
            check=False,
            text=True,
            timeout=SECONDS_FOR_A_GROUP,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (DATA_LIMIT, DATA_LIMIT)),
        )
        if done.returncode == 0 and "panicked" not in done.stderr:
            lines = done.stdout.splitlines()
            return ["ran" if "passed" in it or ", alone" in it else "refused" for it in lines]
        fault = done.stderr.strip()[:400]
    except subprocess.TimeoutExpired:
        fault = "it hangs"
    if len(cases) == 1:
        print(f"seed {cases[0].name} in {dtype}: {fault}", flush=True)
        return ["FAILED"]
    return outcomes(options, cases[: len(cases) // 2]) + outcomes(options, cases[len(cases) // 2 :])


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--count", type=int, default=2000, help="damaged models")
    arguments.add_argument("--seed", type=int, default=0, help="the first one's seed")
    arguments.add_argument("--graphs", type=int, default=200, help="sound models to start from")
    arguments.add_argument("--folder", type=Path, help="keeps all models")
    options = arguments.parse_args()
    counts = Counter[str]()
    # Any compiling is done before the limits apply.
    subprocess.check_call(command(options))
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        sound = write_cases(folder, range(options.graphs))
        for first in range(options.seed, options.seed + options.count, GROUP):
            cases = [folder / "damaged" / str(seed) for seed in range(first, first + GROUP)]
            for case in cases:
                rng = random.Random(case.name)
                shutil.copytree(source := rng.choice(sound), case, dirs_exist_ok=True)
                (case / "model.onnx").write_bytes(damaged(rng, source / "model.onnx"))
            counts.update(outcomes(options, cases))
    print(", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items())))
    sys.exit("FAILED" in counts)


if __name__ == "__main__":
    main()
