#!/usr/bin/env python3
"""Compares seeded random graphs over all supported operators with ONNX Runtime.

A graph has a few chained nodes with odd and empty shapes, of any type and opset. Each node's
expected result is ONNX Runtime's, or that of ONNX's reference evaluator where ONNX Runtime has
none. Where the two disagree, either answer passes. The seeds take the operators in turn, so a few
hundred consecutive seeds use all of them.
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import re
import shutil
import signal
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from cases import Result, nodes_of, parser, run, write_set
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from recipes.draws import F16
from recipes.graph import OPSETS, RECIPES, Graph, free_names, is_available, port
from recipes.oracles import TOLERANCES, Rejected, Value

RANDOM = "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike"
# The folder inside a case that holds the same case with the reference evaluator's answers.
ALTERNATIVE = "reference"
# A file of this name marks a case that computes in float16.
HALF = "float16"


def missing_recipes(manual: Path) -> list[str]:
    section = manual.read_text().split("## Operators")[1].split("\n#")[0]
    table = "".join(line for line in section.splitlines() if line.startswith("|"))
    listed = set(filter(onnx.defs.has, re.findall(r"`([A-Z]\w+)`", table)))
    assert listed, f"{manual} has no table of operators"
    return sorted(listed - set(RECIPES) - set(RANDOM.split()))


def draw(seed: int, rng: np.random.Generator) -> Graph:
    op = sorted(RECIPES)[seed % len(RECIPES)]
    opsets = [opset for opset in OPSETS if is_available(op, opset)]
    # The larger of two draws favours recent opsets.
    g = Graph(rng, int(rng.choice(opsets, 2).max()))
    steps = g.between(1, 5)
    featured = g.between(0, steps - 1)
    for step in range(steps):
        if step == featured:
            g.grow(op, step == steps - 1)
        else:
            with contextlib.suppress(Rejected):
                g.grow(None, step == steps - 1)
    return g


def write_case(folder: Path, g: Graph) -> None:
    read = {name for node in g.nodes for name in free_names([node])}
    outputs = [it for it in g.results if it.name not in read or g.chance(0.15)]
    inputs = [it for it in g.inputs if it.name in read]

    def declare(x: Value) -> onnx.ValueInfoProto:
        shape = [f"{x.name}_{i}" if g.chance(0.3) else n for i, n in enumerate(x.shape)]
        return port(x.name, x.dtype, shape)

    weights = [numpy_helper.from_array(it.array, it.name) for it in g.weights if it.name in read]
    ports = [port(it.name, it.dtype, None) for it in outputs]
    model = g.model(helper.make_graph(g.nodes, "random", [*map(declare, inputs)], ports, weights))
    answers = {folder: [it.array for it in outputs]}
    if any(it.alternative is not None for it in outputs):
        others = [it.array if it.alternative is None else it.alternative for it in outputs]
        answers[folder / ALTERNATIVE] = others
    for case, arrays in answers.items():
        case.mkdir(parents=True)
        onnx.save(model, case / "model.onnx")
        write_set(case / "test_data_set_0", [it.array for it in inputs], arrays)
    used = {name for node in all_nodes(model) for name in [*node.input, *node.output]}
    if any(it.dtype == F16 for it in g.values.values() if it.name in used):
        (folder / HALF).touch()


def generate(folder: Path, seed: int, attempt: int) -> None:
    signal.alarm(60)
    onnxruntime.set_default_logger_severity(4)
    rng = np.random.default_rng([seed, attempt])
    for _ in range(500):
        with contextlib.suppress(Rejected), np.errstate(all="ignore"):
            write_case(folder, draw(seed, rng))
            return
    sys.exit(f"every graph of seed {seed} was rejected")


def generate_safely(folder: Path, seed: int) -> None:
    """Works in a child process, and draws again if ONNX Runtime crashes or hangs there."""
    for attempt in range(10):
        shutil.rmtree(folder, ignore_errors=True)
        child = multiprocessing.get_context("fork").Process(
            target=generate, args=(folder, seed, attempt)
        )
        child.start()
        child.join()
        if child.exitcode == 0:
            return
        if child.exitcode == 1:
            break
    shutil.rmtree(folder, ignore_errors=True)
    sys.exit(f"seed {seed} gives no graph")


def write_cases(folder: Path, seeds: range) -> list[Path]:
    """Returns the case of each seed, and writes those that the folder lacks."""
    # The evaluator imports its operators on first use, which each child would otherwise repeat.
    ReferenceEvaluator(helper.make_node("Abs", ["x"], ["y"]))
    for seed in seeds:
        if not (folder / str(seed)).exists():
            generate_safely(folder / str(seed), seed)
    return [folder / str(seed) for seed in seeds]


def all_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    bodies = [onnx.GraphProto(node=function.node) for function in model.functions]
    return [node for graph in [model.graph, *bodies] for node in nodes_of(graph)]


def failures(options: argparse.Namespace, cases: Sequence[Path]) -> list[Result]:
    failed = []
    for is_half, tolerance in TOLERANCES.items():
        flags = ["--tolerance", str(tolerance)]
        chosen = [case for case in cases if (case / HALF).exists() == is_half]
        # A command line has a limited length.
        for start in range(0, len(chosen), 1000):
            results = run(options, chosen[start : start + 1000], *flags)
            wrong = [each for each in results if each.status != "passed"]
            others = [it for each in wrong if (it := Path(each.case, ALTERNATIVE)).exists()]
            retried = run(options, others, *flags) if others else []
            excused = {Path(each.case).parent for each in retried if each.status == "passed"}
            failed += [each for each in wrong if Path(each.case) not in excused]
    return failed


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--count", type=int, default=300, help="how many graphs")
    arguments.add_argument("--seed", type=int, default=0, help="the first graph's seed")
    arguments.add_argument("--folder", type=Path, help="keeps the cases, and reuses them")
    manual = Path(__file__).parent / "../../docs/onnx.md"
    arguments.add_argument("--manual", type=Path, default=manual, help="lists the operators")
    options = arguments.parse_args()
    if missing := missing_recipes(options.manual):
        sys.exit(f"the manual lists operators that have no recipe: {', '.join(missing)}")

    with tempfile.TemporaryDirectory() as scratch:
        seeds = range(options.seed, options.seed + options.count)
        cases = write_cases(Path(options.folder or scratch), seeds)
        failed = failures(options, cases)
        for each in sorted(failed, key=lambda it: int(Path(it.case).name)):
            model = onnx.load(Path(each.case, "model.onnx"))
            operators = " ".join(Counter(node.op_type for node in all_nodes(model)))
            print(
                f"seed {Path(each.case).name}, opset {model.opset_import[0].version}: {operators}"
            )
            print(f"  {each.status}: {each.detail}")
        disputed = sum((case / ALTERNATIVE).exists() for case in cases)
        print(
            f"random graphs on {options.device}: {len(cases) - len(failed)} of {len(cases)} pass; "
            f"ONNX Runtime and the reference disagree about {disputed}"
        )
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
