"""Runs the scripts of `benches/peers` that need no PyTorch, on the CPU device with a tiny model."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper, save

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "debug/gpulanes"
ON_CPU = [f"--program={PROGRAM}", f"--baseline={PROGRAM}", "--device=cpu", "--rounds=1"]


class Scripts(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def script(self, name: str, *arguments: str | Path) -> tuple[int, str, Any]:
        """Returns the script's exit status, its output and the results that it saved."""
        saved = self.folder / "results.json"
        script = ROOT / "benches/peers" / name
        command: list[str | Path] = [sys.executable, script, *arguments, f"--json={saved}"]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
        return done.returncode, done.stdout, json.loads(saved.read_bytes())

    def export(self, name: str, operator: str) -> Path:
        """Writes a network of one operator, whose expected outputs are those of a ReLU."""
        x, y = (helper.make_tensor_value_info(it, TensorProto.FLOAT, ["n", 4]) for it in "xy")
        graph = helper.make_graph([helper.make_node(operator, ["x"], ["y"])], name, [x], [y])
        folder = self.folder / name
        folder.mkdir()
        opsets = [helper.make_opsetid("", 20)]
        save(helper.make_model(graph, opset_imports=opsets), folder / "model.onnx")
        # Errors are relative to the largest expected value, so every item has a positive one.
        items = np.arange(-6, 6, dtype=np.float32).reshape(4, 3).T.copy()
        np.save(folder / "items.npy", items)
        np.save(folder / "expected.npy", items.clip(min=0))
        return folder

    def executable(self, name: str, output: str) -> Path:
        path = self.folder / name
        path.write_text(f"#!/bin/sh\necho '{output}'\n", encoding="utf-8")
        path.chmod(0o755)
        return path

    def test_wrong_and_failing_networks_are_reported_and_stop_no_other(self) -> None:
        networks = {"wrong": "Abs", "failing": "NoSuchOperator", "right": "Relu"}
        for name, operator in networks.items():
            self.export(name, operator)
        flags = ["--no-peer", "--retries=0", "--loads=batch-64", f"--folder={self.folder}"]
        status, output, results = self.script("networks.py", *networks, *flags, *ON_CPU)
        self.assertEqual(status, 1)
        self.assertEqual(output.count("WRONG VALUES"), 2)
        wrong, _, failing, _, *right = results["rows"]
        self.assertGreater(wrong["error"], 1)
        self.assertIn("NoSuchOperator", failing["failures"]["gpulanes"])
        self.assertEqual([row["mode"] for row in right], ["untuned", "tuned"])
        for row in right:
            self.assertEqual((row["error"], row["failures"]), (0, {}))
            self.assertGreater(min(row["ours"], row["baseline"]), 0)

    def test_the_chart_shows_no_gain_for_wrong_values(self) -> None:
        row = {"network": "net", "mode": "untuned", "ours": 10, "peer": 73}
        rows = [row | {"load": "latency", "error": 0}, row | {"load": "batch-64", "error": 1}]
        saved, chart = self.folder / "saved.json", self.folder / "chart.svg"
        saved.write_text(json.dumps({"setup": {}, "rows": rows, "tuning": []}), encoding="utf-8")
        script = ROOT / "benches/peers/chart.py"
        subprocess.run([sys.executable, script, saved, f"--output={chart}"], check=True)
        text = chart.read_text(encoding="utf-8")
        self.assertEqual([text.count(f">{it}<") for it in ("net", "7.3", "failed")], [1, 1, 1])

    def test_many_clients_are_timed(self) -> None:
        self.export("relu", "Relu")
        flags = ["--no-peer", "--retries=0", "--loads=128-clients", "--measure=untuned"]
        status, _, results = self.script(
            "networks.py", "relu", f"--folder={self.folder}", *flags, *ON_CPU
        )
        [row] = results["rows"]
        self.assertEqual((status, row["load"], row["failures"]), (0, "128-clients", {}))
        self.assertGreater(row["ours"], 0)

    def test_every_start_is_timed_in_both_builds(self) -> None:
        folder = self.export("relu", "Relu")
        files = [str(folder / "model.onnx"), f"--input={folder}/items.npy"]
        status, _, samples = self.script("cold_start.py", *files, *ON_CPU)
        self.assertEqual(status, 0)
        steps = [f"{it} {state}" for it in ("doctor", "f32", "f16") for state in ("cold", "warm")]
        self.assertEqual([list(build) for build in samples.values()], [steps, steps])

    def test_only_a_slower_section_runs_again(self) -> None:
        text = "8 chains: {} µs a task, bare loop 4.00 µs\nrelu    f32   {}   4000    90%"
        new = self.executable("new", text.format("3.00", 3600))
        old = self.executable("old", text.format("2.00", 3000))
        status, output, samples = self.script("compare_builds.py", new, old, "chains", "bandwidth")
        self.assertEqual(status, 0)
        self.assertIn("1 are over 5% slower", output)
        expected = {
            "chains": {"8 chains µs": {"program": [3, 3, 3], "baseline": [2, 2, 2]}},
            "bandwidth": {"relu f32 GB/s": {"program": [3600], "baseline": [3000]}},
        }
        self.assertEqual(samples, expected)


if __name__ == "__main__":
    unittest.main()
