#!/usr/bin/env python3
"""Times fourteen networks in float16 beside torch.compile inside a CUDA graph, and checks values.

PyTorch's figure is the faster of compiled and eager code, each inside a CUDA graph, channels-last,
with batch norms folded and cuDNN benchmarking on. Both sides get the same random weights and
inputs, and wait for each result. Only with 16 in flight does PyTorch never wait. Values are
compared with PyTorch's in float32 on the CPU.

Everything is exported and compiled in parallel first. Then one process at a time uses the GPU.
The exit status is 1 if gpulanes fails or gives wrong values, and not for being slow.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path

from network_results import HEADER, Results
from network_run import Benchmark
from processes import executable
from program import EXPORTERS, LOADS

CLASSIFIERS = ["resnet50", "googlenet", "densenet121", "mobilenet_v2", "mobilenet_v3_large"]
CLASSIFIERS += ["efficientnet_b0", "convnext_tiny"]
NAMES = [*CLASSIFIERS, "unet", "tcn", "encoder", "vit_tiny", "crnn", "speech", "gru_stream"]


def some_of(choices: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        chosen = text.split(",")
        if not set(chosen) <= set(choices):
            raise argparse.ArgumentTypeError(f"choose among {','.join(choices)}")
        return [choice for choice in choices if choice in chosen]

    return parse


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("names", nargs="*", default=NAMES, help=f"{', '.join(NAMES)}, or any of torchvision's")
    add("--program", default="target/release/gpulanes")
    add("--device", default="cuda", help="gpulanes' device; PyTorch needs a GPU")
    add(
        "--measure",
        type=some_of(["untuned", "tuned", "tuning-time"]),
        default="untuned,tuned",
        help="any of untuned, tuned and tuning-time, which tunes batch 1 for both objectives from "
        "empty caches (default: %(default)s)",
    )
    add(
        "--loads",
        type=some_of(LOADS),
        default="latency,batch-64",
        help=f"any of {', '.join(LOADS)} (default: %(default)s)",
    )
    add(
        "--exporter",
        choices=EXPORTERS,
        default=EXPORTERS[0],
        help="how torch.onnx.export writes the models: with dynamo=False at opset 20, with "
        "dynamo=True, which needs onnxscript, with dynamo=False at opset 13, or like the first with "
        "the batch fixed at 1",
    )
    add(
        "--dtype",
        choices=["f16", "bf16", "tf32", "f32"],
        default="f16",
        help="what gpulanes computes in; any but f16 needs --no-peer (default: %(default)s)",
    )
    add("--from-host", action="store_true", help="time from host memory to host memory")
    add("--single-chain", action="store_true", help="let no branches overlap in gpulanes")
    add("--no-peer", action="store_true", help="leave out PyTorch's times")
    add("--baseline", type=executable, metavar="PROGRAM", help="another build to compare with")
    add("--untuned-baseline", action="store_true", help="compare only untuned rows with it")
    add("--rounds", type=int, default=5, help="a figure is the median of this many rounds of 50 ms")
    add(
        "--retries",
        type=int,
        default=2,
        help="further runs of both builds for a row that seems slower; the medians then count",
    )
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="compilations at once")
    add("--timeout", type=float, default=40, help="seconds for one tuning or timing process")
    add("--baseline-tuning-timeout", type=float, default=20, help="the same for the baseline")
    add("--prepare-timeout", type=float, default=1800, help="seconds for all exports and compiling")
    add("--deadline", type=float, help="seconds after which to stop and print the summary")
    add("--folder", type=Path, help="keeps and reuses the exported models, and keeps the logs")
    add("--json", type=Path, metavar="FILE", help="saves the results after every row")
    add(
        "--report",
        type=Path,
        nargs="+",
        metavar="FILE",
        help="measures nothing, and prints the results of these saved runs together",
    )
    options = parser.parse_args()
    if min(options.rounds, options.jobs) < 1:
        parser.error("--rounds and --jobs must be at least 1")
    if options.dtype != "f16" and not options.no_peer:
        parser.error(f"PyTorch runs in f16, so --dtype {options.dtype} needs --no-peer")
    return options


def main() -> None:
    options = parse_options()
    if options.report:
        results = Results.merged(options.report)
        print(HEADER, *results.rows, *results.tuning, sep="\n")
    else:
        options.program = executable(options.program)
        with (
            tempfile.TemporaryDirectory() as scratch,
            contextlib.closing(Benchmark(options, Path(scratch))) as benchmark,
        ):
            results = benchmark.run()
    results.print_summary()
    sys.exit(results.has_failures())


if __name__ == "__main__":
    main()
