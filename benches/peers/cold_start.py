#!/usr/bin/env python3
"""Times `gpulanes run` from start to exit, with empty and with warm caches, beside `doctor`.

`doctor` only loads the libraries and opens the device, so the difference is what a model costs.
Empty caches are a new folder for gpulanes' own and for the CUDA driver's. The warm run uses what
the cold run left there. Each figure is a median.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from processes import Failure, executable, run

# How many seconds longer than `doctor` a run may take.
LIMITS = {"cold": 2.0, "warm": 0.6}

# The seconds of each round, by build and then by the name of the step.
Samples = dict[str, dict[str, list[float]]]


def one_round(options: argparse.Namespace, program: Path, samples: dict[str, list[float]]) -> bool:
    """Adds a sample to each step, prints them, and returns whether all steps succeeded."""
    steps: list[tuple[str, str, list[str | Path]]] = []
    with tempfile.TemporaryDirectory() as scratch:
        steps += [(f"doctor {state}", "doctor", ["doctor"]) for state in LIMITS]
        for dtype in options.dtypes.split(","):
            arguments = ["run", options.model, f"--dtype={dtype}", f"--output={scratch}/outputs"]
            arguments += [f"--input={file}" for file in options.input]
            steps += [(f"{dtype} {state}", dtype, arguments) for state in LIMITS]
        failed = set()
        for step, caches, arguments in steps:
            # A run that follows a failed one would not find warm caches.
            if caches in failed:
                continue
            command = [program, *arguments, f"--device={options.device}"]
            try:
                samples[step].append(run(command, options.timeout, Path(scratch, caches)).seconds)
                print(f"  {step} {samples[step][-1]:.2f}", end="", flush=True)
            except Failure as failure:
                failed.add(caches)
                print(f"  {step} FAILED ({failure})", end="", flush=True)
    print(flush=True)
    return not failed


def print_table(samples: Samples) -> None:
    print(f"\n{'build':<10}{'run':<11}{'seconds':>8}{'doctor':>8}{'longer by':>11}{'limit':>7}")
    for who, steps in samples.items():
        for step, times in steps.items():
            what, state = step.split()
            if what == "doctor" or not (doctor := steps.get(f"doctor {state}")):
                continue
            extra, limit = median(times) - median(doctor), LIMITS[state]
            figures = f"{median(times):>8.2f}{median(doctor):>8.2f}{extra:>11.2f}{limit:>7.1f}"
            print(f"{who:<10}{step:<11}{figures}{'  OVER' if extra > limit else ''}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", type=Path)
    add("--input", action="append", default=[], metavar="NAME=FILE", help="as for `gpulanes run`")
    add("--program", type=executable, default="target/release/gpulanes")
    add("--baseline", type=executable, metavar="PROGRAM", help="another build to compare with")
    add("--device", default="cuda")
    add("--dtypes", default="f32,f16")
    add("--rounds", type=int, default=3)
    add("--baseline-rounds", type=int, help="fewer rounds for a baseline that starts slowly")
    add("--timeout", type=float, default=60, help="seconds for one process")
    add("--json", type=Path, metavar="FILE", help="saves every sample")
    options = parser.parse_args()
    builds = {"gpulanes": (options.program, options.rounds)}
    if options.baseline:
        builds["baseline"] = (options.baseline, options.baseline_rounds or options.rounds)

    # A machine's first process reads CUDA's libraries from disk, which no later one has to.
    print("not counted:", end="")
    one_round(options, options.program, defaultdict(list))
    samples: Samples = {who: defaultdict(list) for who in builds}
    succeeded = True
    for index in range(options.rounds):
        for who, (program, rounds) in builds.items():
            if index < rounds:
                print(f"{who}, round {index + 1}:", end="")
                succeeded &= one_round(options, program, samples[who])
    # A step that never succeeded has no samples.
    samples = {who: {s: t for s, t in steps.items() if t} for who, steps in samples.items()}
    print_table(samples)
    if options.json:
        options.json.write_text(json.dumps(samples, indent=1) + "\n", encoding="utf-8")
    sys.exit(not succeeded)


if __name__ == "__main__":
    main()
