"""Whole programs: other people's libraries, ONNX's backend tests, the example and the manual."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import DOUBLE, ROOT, in_new_interpreter

HERE = Path(__file__).parent


def python(*arguments):
    # A script that starts another by its first line must get this interpreter too.
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    command = [sys.executable, *map(str, arguments)]
    return subprocess.check_output(command, text=True, env=os.environ | {"PATH": path}, timeout=900)


@pytest.mark.parametrize(
    "modules", ["silero_vad torch", "rapidocr_onnxruntime cv2", "magika", "openwakeword sklearn"]
)
def test_an_unmodified_library_gives_the_same_results(device, modules):
    if missing := [it for it in modules.split() if not importlib.util.find_spec(it)]:
        pytest.skip(f"{missing[0]} is not installed")
    ours, theirs = (
        json.loads(python(HERE / "libraries.py", modules.split()[0], backend))
        for backend in [device, "onnxruntime"]
    )
    assert ours[0] == theirs[0]
    np.testing.assert_allclose(ours[1], theirs[1], atol=1e-3)


def test_onnxs_backend_tests_pass_with_the_counts_of_the_manual():
    report = python(ROOT / "tests/onnx/backend.py", "--runner", HERE / "onnx_cases.py")
    found = re.findall(r"^(\S+) on cpu: (\d+) cases, (\d+) passed", report, re.MULTILINE)
    manual = (ROOT / "docs/onnx.md").read_text().split("## Conformance")[1].replace(",", "")
    assert found == re.findall(r"^\| `([a-z-]+)` \| (\d+) \| (\d+) \|", manual, re.MULTILINE)
    assert len(found) == 3


def test_the_example_scores_a_parquet_data_set(device, tmp_path):
    pytest.importorskip("distributed")
    pd = pytest.importorskip("pandas")
    records = pd.DataFrame({"key": range(250), "a": np.arange(250) / 4, "b": np.arange(250) % 7})
    (tmp_path / "in").mkdir()
    for part, (start, end) in enumerate([(0, 100), (100, 100), (100, 250)]):
        records[start:end].to_parquet(tmp_path / f"in/{part}.parquet", index=False)
    (tmp_path / "model.onnx").write_bytes(DOUBLE)
    paths = [tmp_path / name for name in ["model.onnx", "in", "out"]]
    flags = ["--features", "b", "a", "--batch", 64, "--device", device]
    python(ROOT / "python/examples/score_parquet.py", *paths, *flags)
    scored = pd.read_parquet(tmp_path / "out").sort_values("key")
    assert scored[["score_0", "score_1"]].to_numpy().tolist() == (
        (2 * records[["b", "a"]]).to_numpy().tolist()
    )


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_manuals_code_runs(page, tmp_path):
    (tmp_path / "model.onnx").write_bytes(DOUBLE)
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    blocks = re.findall(
        r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL
    )
    # Some blocks need a server, or a library or a GPU that may be missing.
    blocks = [it for it in blocks if not re.search("torch|rapidocr|tritonclient", it)]
    assert blocks
    in_new_interpreter("\n".join(["import os; os.chdir(sys.argv[1])", *blocks]), tmp_path)
