"""Starts the real `gpulanes serve` on loopback, with small models, and speaks raw HTTP to it."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import time
from pathlib import Path

import numpy as np
import onnx

ROOT = Path(__file__).parents[2]
PROGRAM = os.environ.get("GPULANES_PROGRAM", ROOT / "target/debug/gpulanes")
DEVICE = "cuda" if os.environ.get("GPULANES_REQUIRE_CUDA") == "1" else "cpu"

DOUBLE = "double (float[n, m] x) => (float[n, m] y) { y = Add(x, x) }"
TOTAL = """total (float[n, 2] x, float[n, 2] old) => (float[n, 2] y, float[n, 2] new) {
    new = Add(x, old)
    y = Neg(new)
}"""
# Its answer is as large as its client asks for.
WIDEN = "widen (float[1] x, int64[1] n) => (float[m] y) { y = Expand(x, n) }"


def write_model(path, graph):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}'), path)
    return path


def model_flags(folder, **graphs):
    return [f"--model={name}={write_model(folder / name, it)}" for name, it in graphs.items()]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def binary_request(model, x, **parameters):
    """The head and the body of a request with one binary input."""
    tensor = {"name": "x", "datatype": "FP32", "shape": list(x.shape)}
    tensor["parameters"] = {"binary_data_size": x.nbytes}
    header = {"inputs": [tensor], "parameters": {"binary_data_output": True, **parameters}}
    text = json.dumps(header).encode()
    head = f"POST /v2/models/{model}/infer HTTP/1.1\r\ncontent-length: {len(text) + x.nbytes}\r\n"
    return (
        f"{head}inference-header-content-length: {len(text)}\r\n\r\n".encode(),
        text + x.tobytes(),
    )


def widen_request(count):
    x = {"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}
    n = {"name": "n", "datatype": "INT64", "shape": [1], "data": [count]}
    body = json.dumps({"inputs": [x, n], "parameters": {"binary_data_output": True}})
    head = f"POST /v2/models/widen/infer HTTP/1.1\r\ncontent-length: {len(body)}\r\n\r\n"
    return (head + body).encode()


def answer(connection):
    """The status, and the floats of a binary output or else the text."""
    response = http.client.HTTPResponse(connection)
    response.begin()
    body, start = response.read(), response.getheader("inference-header-content-length")
    return response.status, np.frombuffer(body[int(start) :], "f4") if start else body.decode()


class Server:
    def __init__(self, process):
        self.process = process
        addresses = json.loads(process.stdout.readline())
        self.http, self.grpc = addresses["http"], addresses["grpc"]

    def connect(self, *pieces):
        host, port = self.http.split(":")
        connection = socket.create_connection((host, int(port)), timeout=60)
        connection.sendall(b"".join(pieces))
        return connection

    def call(self, line, body=b"", **headers):
        lines = [f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items()]
        head = f"{line} HTTP/1.1\r\n{''.join(lines)}content-length: {len(body)}\r\n\r\n"
        with self.connect(head.encode(), body) as connection:
            return answer(connection)

    def metric(self, name):
        lines = self.call("GET /metrics")[1].splitlines()
        return next(float(it.split()[-1]) for it in lines if it.startswith(name))

    def resident_mib(self):
        pages = int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE") >> 20


def command(*flags):
    usual = ["--json", f"--device={DEVICE}", "--listen=127.0.0.1:0", "--grpc=127.0.0.1:0"]
    return [PROGRAM, "serve", *usual, *map(str, flags)]


@contextlib.contextmanager
def serving(*flags):
    """Yields a server that is ready, and checks that it ends cleanly."""
    with subprocess.Popen(command(*flags), stdout=subprocess.PIPE) as process:
        try:
            server = Server(process)
            wait_until(lambda: server.call("GET /v2/health/ready")[0] == 200)
            yield server
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()
