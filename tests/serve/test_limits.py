"""Clients that are slow, greedy or wrong, and servers that cannot start."""

import contextlib
import gzip
import json
import socket
import subprocess

import grpc
import numpy as np
import pytest
from servers import (
    DOUBLE,
    WIDEN,
    answer,
    binary_request,
    command,
    model_flags,
    serving,
    wait_until,
    widen_request,
    write_model,
)

ROW = np.float32([[1, 2]])
INFER = "POST /v2/models/double/infer"
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"


@pytest.fixture
def models(tmp_path):
    return model_flags(tmp_path, double=DOUBLE, widen=WIDEN)


def is_served(server):
    with server.connect(*binary_request("double", ROW)) as connection:
        status, values = answer(connection)
    return status == 200 and values.tolist() == [2, 4]


def read_to_end(connection):
    length = 0
    with connection, contextlib.suppress(ConnectionResetError):
        while chunk := connection.recv(1 << 20):
            length += len(chunk)
    return length


def raw_call(server, message, method="ModelInfer", **options):
    with grpc.insecure_channel(server.grpc) as channel, pytest.raises(grpc.RpcError) as raised:
        channel.unary_unary(f"/inference.GRPCInferenceService/{method}")(message, **options)
    return raised.value.code().name


def test_no_declaration_or_compression_gets_past_the_limits(models):
    def tensor(**changes):
        x = {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [[1, 2]]} | changes
        return json.dumps({"inputs": [x]}).encode()

    with serving(*models, "--max-body=1MiB", "--max-held=8MiB") as server:
        bomb = gzip.compress(bytes(100 << 20))
        cases = [
            (server.call(INFER, tensor(shape=[1 << 19, 1 << 20])), 400, "but there are 2"),
            (server.call(INFER, tensor(shape=[-1, 2])), 400, "-1 is negative"),
            (server.call(INFER, tensor(data=[1, None])), 400, "null"),
            (server.call(INFER, tensor(datatype="INT8", data=[1, 1.5])), 400, "1.5 is no int8"),
            (server.call(INFER, tensor().replace(b"[[1, 2]]", b"[" * 9999 + b"]" * 9999)), 400, ""),
            (server.call(INFER, tensor(), inference_header_content_length=999), 400, "999"),
            (server.call(INFER, bomb, content_encoding="gzip"), 413, "1048576"),
            (server.call(INFER, tensor(), content_encoding="gzip"), 400, "inflated"),
            (server.call(INFER, tensor(), content_encoding="br"), 415, "br"),
            (server.call(INFER, bytes(4 << 20)), 413, "1048576"),
            (answer(server.connect(widen_request(3 << 20))), 413, "8388608"),
            (server.call(INFER, tensor(shape=[1] * 99)), 400, "over 64 items"),
            (server.call(INFER, b'{"parameters": {"sequence_id": [[0], '), 400, "a sequence_id"),
            (server.call("GET /v3"), 404, "no route"),
        ]
        for (status, body), expected, words in cases:
            assert status == expected and words in json.loads(body)["error"], body
        assert raw_call(server, bytes(2 << 20)) == "RESOURCE_EXHAUSTED"
        assert raw_call(server, b"\x2a\0" * 100_000) == "RESOURCE_EXHAUSTED"
        assert raw_call(server, bytes(100), "ServerLive") == "RESOURCE_EXHAUSTED"
        assert raw_call(server, b"\x1a\x80\x10" + b"i" * 2048) == "RESOURCE_EXHAUSTED"
        zipped = {"compression": grpc.Compression.Gzip}
        assert raw_call(server, bytes(50 << 20), **zipped) == "RESOURCE_EXHAUSTED"
        assert raw_call(server, b"\xff\xff") == "INVALID_ARGUMENT"
        assert json.loads(server.call(INFER, tensor())[1])["outputs"][0]["data"] == [2, 4]
        wait_until(lambda: server.metric("gpulanes_held_bytes") == 0)


def test_a_client_that_stalls_is_dropped(models):
    with serving(*models, "--client-timeout=1") as server:
        head, body = binary_request("double", ROW)
        silent_call = socket.create_connection(tuple(server.grpc.split(":")), timeout=60)
        silent_call.sendall(PREFACE)
        stalled = [server.connect(), server.connect(head[:20]), silent_call]
        in_body, not_reading = (
            server.connect(head, body[:9]),
            server.connect(widen_request(8 << 20)),
        )
        assert answer(in_body)[0] == 408
        assert [read_to_end(it) < 100 for it in stalled] == [True] * 3
        wait_until(lambda: server.metric('nv_inference_request_success{model="widen"') == 1)
        wait_until(lambda: server.metric("gpulanes_held_bytes") == 0)
        assert read_to_end(not_reading) < 32 << 20 and is_served(server)


def test_overload_is_refused_at_once(models):
    with serving(*models, "--max-requests=1", "--max-held=100MiB", "--max-connections=8") as server:
        head, body = binary_request("double", ROW)
        with server.connect(head) as first:
            wait_until(lambda: server.metric("gpulanes_requests") == 1)
            assert server.call(INFER)[0] == 503 and raw_call(server, b"") == "UNAVAILABLE"
            first.sendall(body)
            assert answer(first)[0] == 200

        with server.connect(widen_request(10 << 20)) as slow_reader:
            slow_reader.recv(1)
            status, text = answer(server.connect(widen_request(10 << 20)))
            assert status == 503 and "requests hold" in text and is_served(server)
        wait_until(lambda: server.metric("gpulanes_held_bytes") == 0)

        with contextlib.ExitStack() as stack:
            for _ in range(8):
                stack.enter_context(server.connect())
            status, text = server.call("GET /v2")
            assert status == 503 and "connections" in json.loads(text)["error"]
        wait_until(lambda: is_served(server))


def test_sigterm_finishes_what_is_under_way(models):
    def is_closed():
        try:
            server.connect().close()
        except ConnectionError:
            return True

    with serving(*models) as server:
        head, body = binary_request("double", ROW)
        with server.connect(head) as under_way, server.connect(head[:20]):
            wait_until(lambda: server.metric("gpulanes_requests") == 1)
            server.process.terminate()
            wait_until(is_closed)
            under_way.sendall(body)
            assert answer(under_way)[1].tolist() == [2, 4]
            assert server.process.wait(20) == 0


def test_a_server_that_cannot_start_says_why(models, tmp_path):
    (tmp_path / "token").write_text("\n")
    cases = {
        "cannot read": ["--model=m=no such file"],
        "two models are named": models[:1],
        "a state is given for": ["--state=other:x=y"],
        "no input": ["--state=double:h=y"],
        "the token must": [f"--token-file={tmp_path}/token"],
        "cannot read the repository": [f"--model-repository={tmp_path}/none"],
    }
    for words, flags in cases.items():
        done = subprocess.run(
            command(*models, *flags), capture_output=True, text=True, timeout=60, check=False
        )
        assert done.returncode == 1 and words in done.stderr, done.stderr
        assert ("any user of this machine" in done.stderr) == ("token" not in words)


def test_a_repository_says_what_it_does_not_serve_or_read(tmp_path):
    write_model(tmp_path / "m/1/net.onnx", DOUBLE)
    (tmp_path / "m/config.pbtxt").write_text('default_model_filename: "net.onnx"')
    for folder, words in [(tmp_path, "config.pbtxt is not read"), (tmp_path / "m", "a version")]:
        flags = command(f"--model-repository={folder}")
        done = subprocess.run(flags, capture_output=True, text=True, timeout=60, check=False)
        assert done.returncode == 1 and "no model that can be served" in done.stderr, done.stderr
        assert words in done.stderr and "NAME/VERSION/model.onnx" in done.stderr


def test_a_refused_load_names_its_own_cause(models):
    causes = {
        b"{": "the JSON is wrong: EOF",
        b'{"parameters": {"config": }}': "the JSON is wrong: expected value",
        b'{"parameters": {"config": "{}"}}': "a load takes no configuration",
    }
    with serving(*models, "--allow-loading") as server:
        load = "POST /v2/repository/models/double/load"
        for body, cause in causes.items():
            status, text = server.call(load, body)
            assert status == 400 and json.loads(text)["error"].startswith(cause), text
        for body in [b"", b"{}", b'{"parameters": {}}', b'{"parameters": null}']:
            assert server.call(load, body)[0] == 200
