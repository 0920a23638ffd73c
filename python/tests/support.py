"""Small models, and ways to hold work back and to run a fresh interpreter."""

import subprocess
import sys
import textwrap
import time
from pathlib import Path

import gpulanes
import numpy as np
import onnx

ROOT = Path(__file__).parents[2]


def model(graph, **properties):
    parsed = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}')
    onnx.helper.set_model_props(parsed, properties)
    return parsed.SerializeToString()


# `sum` is x + y, and `product` is x * y.
PAIR = model(
    """pair (float[n, 2] x, float[n, 2] y) => (float[n, 2] sum, float[n, ?] product) {
        sum = Add(x, y)
        product = Mul(x, y)
    }""",
    alphabet="abc",
)
DOUBLE = model("double (float[n, m] x) => (float[n, m] y) { y = Add(x, x) }")
ROW = np.array([[1, 2]], np.float32)


def gated(scope):
    """A model whose run stays on the host until a second one fills its batch."""
    return gpulanes.Model(scope, DOUBLE, max_batch=2, max_wait=3600)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def in_new_interpreter(code, *arguments):
    """Runs `code`, which must exit with 0 and print no warning, and returns its output."""
    start = f"import sys; sys.path.append({str(Path(__file__).parent)!r})\n"
    start += "import gpulanes, numpy as np\n"
    command = [sys.executable, "-c", start + textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()
