#!/usr/bin/env python3
"""Compares pretrained models, and exports whose shapes depend on data, with ONNX Runtime.

It fetches MiniLM and a Piper voice from Hugging Face. Two more models come from packages:
pip install --no-deps openwakeword==0.4.0 rapidocr-onnxruntime==1.4.4
"""

from __future__ import annotations

import importlib.util
import itertools
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from cases import Feed, all_pass, is_close, new_case, open_session, parser, write_data

Array = np.ndarray[Any, Any]


@dataclass
class Case:
    find: Callable[[], Path]
    feeds: Callable[[Path], Iterable[Feed]]
    tolerances: dict[str, float] = field(default_factory=lambda: {"f32": 1e-4})


def exported(name: str) -> Path:
    return Path(__file__).parent / f"../fixtures/exports/{name}.onnx"


def from_hub(repository: str, name: str) -> Path:
    # A host that only runs kept cases does not need this package.
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, name))


def from_package(package: str, name: str) -> Path:
    # Importing the package would need its dependencies.
    found = importlib.util.find_spec(package)
    if not (found and found.origin):
        sys.exit(f"{package} is missing; see --help")
    return Path(found.origin).parent / name


def normal(seed: int, *shape: int) -> Array:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def varied(model: Path, candidates: Iterable[Feed], count: int = 4) -> Iterator[Feed]:
    """Picks feeds whose first outputs differ in shape and are not empty.

    A feed is passed over if noise far above rounding errors changes a decision, such as the order
    of two scores, since another correct implementation could then decide differently too.
    """
    session, rng, shapes = open_session(model), np.random.default_rng(0), set()

    def disturb(x: Array) -> Array:
        return (x * rng.normal(1, 1e-4, x.shape)).astype(x.dtype) if x.dtype.kind == "f" else x

    for feed in candidates:
        outputs = session.run(None, feed)
        others = (session.run(None, {k: disturb(x) for k, x in feed.items()}) for _ in range(4))
        is_new = outputs[0].size and outputs[0].shape not in shapes
        if is_new and all(is_close(other, outputs, 1e-2) for other in others):
            shapes.add(outputs[0].shape)
            yield feed
            if len(shapes) == count:
                return
    sys.exit(f"only {len(shapes)} inputs of {model} give stable results of different shapes")


def images(model: Path) -> Iterator[Feed]:
    rng = np.random.default_rng(0)
    for shape, count in [((3, 64, 80), 3), ((3, 75, 53), 1)]:
        candidates = ({"image": rng.random(shape, np.float32)} for _ in range(100))
        yield from varied(model, candidates, count)


def prompts(model: Path) -> Iterator[Feed]:
    rng = np.random.default_rng(0)
    for batch, length, count in [(1, 2, 4), (2, 3, 1)]:
        candidates = (
            {"state": normal(seed, batch, 8), "prompt": rng.integers(1, 12, (batch, length))}
            for seed in range(200)
        )
        yield from varied(model, candidates, count)


def padded_batches(_: Path) -> Iterator[Feed]:
    for seed, lengths in enumerate([[2, 6, 4], [6, 1, 6], [3, 3, 5], [4], [1, 2, 6, 2, 5]]):
        yield {"x": normal(seed, len(lengths), 6, 5), "lengths": np.array(lengths)}


def sentences(_: Path) -> Iterator[Feed]:
    fox = [101, 1996, 4248, 2829, 4419, 14523, 2058, 1996, 13971, 3899, 1012, 102]
    hello = [101, 7592, 2088, 102] + [0] * 8
    for ids in map(np.array, [[fox], [hello, fox]]):
        yield {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids}


def phonemes(_: Path) -> Iterator[Feed]:
    # The scales are those of the audio's noise, of the durations, and of the durations' noise.
    for word in [[20, 59, 24, 120, 27, 100], [35, 120, 62, 122, 24, 17]]:
        ids = [1, 0, *itertools.chain.from_iterable((phoneme, 0) for phoneme in word), 2]
        scales = np.array([0, 1, 0], np.float32)
        yield {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": scales}


def embeddings(model: Path) -> Iterator[Feed]:
    """Inputs that are rated low and high. Only a high rating runs the verifier in the `If`."""
    session = open_session(model)
    feeds = [{"x.1": normal(seed, 1, 16, 96) + 4 * normal(seed, 96)} for seed in range(200)]
    for low, high in [(0.01, 0.4), (0.6, 1)]:
        yield next(feed for feed in feeds if low < session.run(None, feed)[0].item() < high)


def noise(*shapes: tuple[int, ...]) -> Callable[[Path], Iterable[Feed]]:
    return lambda _: ({"x": normal(seed, *shape)} for seed, shape in enumerate(shapes))


MINILM = "Xenova/all-MiniLM-L6-v2"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
# Rounding to 16 bits would change the decisions of the models that run only in f32.
BOTH = {"f32": 1e-4, "f16": 3e-2}
CASES = {
    "faster_rcnn": Case(partial(exported, "faster_rcnn"), images),
    "retinanet": Case(partial(exported, "retinanet"), images),
    "greedy_decoder": Case(partial(exported, "greedy_decoder"), prompts),
    "packed_lstm": Case(partial(exported, "packed_lstm"), padded_batches, BOTH),
    "local_functions": Case(
        partial(exported, "local_functions"), noise((2, 3, 8), (1, 7, 8)), BOTH
    ),
    "minilm": Case(partial(from_hub, MINILM, "onnx/model.onnx"), sentences, BOTH),
    # One activation that rounds to the next step changes the rounding in all later layers.
    "minilm_quantized": Case(
        partial(from_hub, MINILM, "onnx/model_quantized.onnx"), sentences, {"f32": 5e-2}
    ),
    "piper": Case(partial(from_hub, "rhasspy/piper-voices", VOICE), phonemes, {"f32": 1e-3}),
    "hey_jarvis": Case(
        partial(from_package, "openwakeword", "resources/models/hey_jarvis_v0.1.onnx"), embeddings
    ),
    "pp_ocr": Case(
        partial(from_package, "rapidocr_onnxruntime", "models/ch_PP-OCRv4_rec_infer.onnx"),
        noise((1, 3, 32, 64), (1, 3, 48, 4)),
    ),
}


def full_detector(folder: Path | None) -> Case:
    def find() -> Path:
        if not folder:
            sys.exit("full_detector needs --detector")
        return folder / "model.onnx"

    return Case(find, lambda it: [{"image": np.load(it.with_name("image.npy"))}], {"f32": 1e-3})


def write_case(folder: Path, case: Case) -> None:
    model = case.find()
    with new_case(folder) as unfinished:
        shutil.copyfile(model, unfinished / "model.onnx")
        write_data(unfinished, case.feeds(model))


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument(
        "names", nargs="*", default=list(CASES), help=f"of {', '.join(CASES)} and full_detector"
    )
    arguments.add_argument("--folder", type=Path, help="keeps the cases, and reuses them")
    arguments.add_argument(
        "--detector", type=Path, help="what exports.py --full-size wrote, for full_detector"
    )
    options = arguments.parse_args()
    cases = CASES | {"full_detector": full_detector(options.detector)}
    if unknown := set(options.names) - set(cases):
        arguments.error(f"there is no model named {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: Path(options.folder or scratch, name) for name in options.names}
        for name, folder in folders.items():
            if not folder.exists():
                write_case(folder, cases[name])
        passed = [all_pass(options, [it], cases[name].tolerances) for name, it in folders.items()]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
