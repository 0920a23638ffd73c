#!/usr/bin/env python3
"""Runs ONNX's backend tests from the installed package, which must be onnx 1.22.

A case must pass, or be refused with the name of something in it that docs/onnx.md rules out.
"""

from __future__ import annotations

import re
import sys
from collections import Counter
from pathlib import Path

import onnx
from cases import Result, nodes_of, parser, run

SUITES = ["node", "pytorch-converted", "pytorch-operator"]
UNSUPPORTED_TYPES = "string|complex|float8|float4|u?int4|u?int2"


# The expected values of these cases are samples of NumPy's generator, which no runtime draws.
SAMPLED = "test_bernoulli"
# These expect 2e-7 where the exact result is zero, so their tolerance follows their largest value.
NOISY = "test_dft_inverse"


def reason(result: Result, operators: set[str]) -> str | None:
    """The known limit that explains the refusal, if one explains every item of its message."""
    nodes = nodes_of(onnx.load(Path(result.case, "model.onnx")).graph)
    unsupported = {node.op_type for node in nodes if node.domain or node.op_type not in operators}
    patterns = {
        "an operator": rf"\b({'|'.join(unsupported) or '$^'}) node .*: the operator is not supported",
        "a type": rf": the type ({UNSUPPORTED_TYPES}) is not supported|: only tensors with",
        "an old opset": r"^opset [1-5]:|Scan node .*: its form in opset 8",
        "random numbers": r"Dropout node .*: training mode",
    }
    found = [
        next((why for why, pattern in patterns.items() if re.search(pattern, item)), None)
        for item in result.detail
    ]
    return None if None in found else next(why for why in patterns if why in found)


def main() -> None:
    arguments = parser(__doc__)
    installed = Path(onnx.__file__).parent / "backend/test/data"
    arguments.add_argument("--data", type=Path, default=installed, help="a copy of the suites")
    manual = Path(__file__).parent / "../../docs/onnx.md"
    arguments.add_argument("--manual", type=Path, default=manual, help="lists the operators")
    options = arguments.parse_args()
    table = options.manual.read_text().split("## Operators")[1].split("\n#")[0]
    operators = set(re.findall(r"`([A-Z]\w+)`", table))

    folders = [options.data / suite for suite in SUITES]
    cases = [model.parent for folder in folders for model in sorted(folder.glob("*/model.onnx"))]
    if not cases:
        sys.exit(f"{options.data} has no cases; install onnx==1.22.0, since later ones lack them")
    counts: dict[str, Counter[str]] = {suite: Counter() for suite in SUITES}
    sampled, noisy = (
        [it for it in cases if it.name.startswith(start)] for start in (SAMPLED, NOISY)
    )
    results = run(options, [case for case in cases if case not in {*sampled, *noisy}])
    results += run(options, noisy, "--tolerance", "1e-7") + run(
        options, sampled, "--tolerance", "1"
    )
    for result in results:
        outcome = "passed" if result.status == "passed" else "FAILED"
        if outcome == "passed" and Path(result.case) in sampled:
            outcome = "ran with other random numbers"
        if result.status == "refused" and (why := reason(result, operators)):
            outcome = f"refused for {why}"
        if outcome == "FAILED":
            print(f"{Path(result.case).name} {result.status}: {result.detail}")
        counts[Path(result.case).parent.name][outcome] += 1
    for suite, count in counts.items():
        outcomes = ", ".join(f"{number} {outcome}" for outcome, number in sorted(count.items()))
        print(f"{suite} on {options.device}: {count.total()} cases, {outcomes}")
    sys.exit(any(count["FAILED"] for count in counts.values()))


if __name__ == "__main__":
    main()
