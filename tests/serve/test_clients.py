"""The stock tritonclient against the real server, over both transports."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import onnxruntime
import pytest
import tritonclient.grpc
import tritonclient.http
from numpy.testing import assert_array_equal
from servers import DOUBLE, ROOT, TOTAL, WIDEN, model_flags, serving, wait_until, write_model
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

TYPES = {"bool": "?", "float16": "f2", "float": "f4", "double": "f8"}
TYPES |= {f"{sign}int{bits}": f"{sign}int{bits}" for sign in ["", "u"] for bits in [8, 16, 32, 64]}
ECHO = "echo ({}) => ({}) {{ {} }}".format(
    ", ".join(f"{it}[n, 2] x_{it}" for it in TYPES),
    ", ".join(f"{it}[n, 2] y_{it}" for it in TYPES),
    " ".join(f"y_{it} = Identity(x_{it})" for it in TYPES),
)
DETECTOR = ROOT / "tests/fixtures/exports/faster_rcnn.onnx"
ROW = np.float32([[1, 2]])
ODD_NAME = 'a "b\\ é'


class Client:
    """Hides the few differences between the two clients."""

    def __init__(self, transport, server):
        self.module, self.is_grpc = getattr(tritonclient, transport), transport == "grpc"
        self.raw = self.module.InferenceServerClient(getattr(server, transport))

    def inputs(self, feed, **options):
        inputs = []
        for name, array in feed.items():
            inputs.append(
                self.module.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
            )
            inputs[-1].set_data_from_numpy(array, **options)
        return inputs

    def run(self, model, x, **options):
        return self.raw.infer(model, self.inputs({"x": x}), **options).as_numpy("y")

    def get(self, method, *arguments):
        return getattr(self.raw, method)(*arguments, **{"as_json": True} if self.is_grpc else {})


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    graphs = {"double": DOUBLE, "total": TOTAL, "echo": ECHO, ODD_NAME: DOUBLE}
    flags = model_flags(tmp_path_factory.mktemp("models"), **graphs)
    with serving(*flags, f"--model=detector={DETECTOR}", "--state=total:old=new") as server:
        yield server


@pytest.fixture(params=["http", "grpc"])
def transport(request):
    return request.param


@pytest.fixture
def client(server, transport):
    return Client(transport, server)


def refused(words):
    return pytest.raises(InferenceServerException, match=words)


def extremes():
    feed = {"x_bool": np.array([[True, False]])}
    for name, dtype in list(TYPES.items())[1:]:
        if "int" in name:
            feed[f"x_{name}"] = np.array([[np.iinfo(dtype).min, np.iinfo(dtype).max]], dtype)
        else:
            rows = [[np.nan, -np.inf], [np.inf, 0.1], [np.finfo(dtype).max, 1 / 3]]
            feed[f"x_{name}"] = np.array(rows, dtype)
    return {name: np.resize(array, (3, 2)) for name, array in feed.items()}


def test_the_server_describes_itself_and_its_models(client):
    assert client.raw.is_server_live() and client.raw.is_server_ready()
    assert client.raw.is_model_ready("double", "1") and client.raw.is_model_ready(ODD_NAME)
    assert not client.raw.is_model_ready("double", "2") and not client.raw.is_model_ready("none")
    assert {"sequence", "statistics"} <= set(client.get("get_server_metadata")["extensions"])
    (x,) = client.get("get_model_metadata", "total")["inputs"]
    assert (x["name"], x["datatype"], list(map(int, x["shape"]))) == ("x", "FP32", [-1, 2])
    config = client.get("get_model_config", "total")
    config = config.get("config", config)
    assert config["max_batch_size"] == 64 and "sequence_batching" in config
    for (port,) in [config["input"], config["output"]]:
        assert (port["data_type"], list(map(int, port["dims"]))) == ("TYPE_FP32", [2])
    index = client.get("get_model_repository_index")
    assert [it["state"] for it in (index["models"] if client.is_grpc else index)] == ["READY"] * 5
    with refused("not started to load"):
        client.raw.unload_model("double")


def test_a_detector_gives_onnxruntimes_values(client):
    session = onnxruntime.InferenceSession(DETECTOR)
    (port,) = session.get_inputs()
    shape = [it if isinstance(it, int) else 64 for it in port.shape]
    feed = {port.name: np.random.default_rng(0).random(shape, np.float32)}
    result = client.raw.infer("detector", client.inputs(feed))
    for port, expected in zip(session.get_outputs(), session.run(None, feed), strict=True):
        assert expected.size > 0
        np.testing.assert_allclose(result.as_numpy(port.name), expected, atol=1e-3, strict=True)


def test_every_type_arrives_whole(client):
    feed = extremes()
    result = client.raw.infer("echo", client.inputs(feed), request_id='é"')
    for name, array in feed.items():
        assert_array_equal(result.as_numpy(f"y{name[1:]}"), array, strict=True)
    response = result.get_response()
    assert (response.id if client.is_grpc else response["id"]) == 'é"'


def test_json_and_binary_tensors_mix(server):
    client, feed = Client("http", server), extremes()
    for odd in [0, 1]:
        inputs = client.inputs(feed, binary_data=False)
        inputs[odd::2] = client.inputs(feed)[odd::2]
        names = [f"y_{it}" for it in reversed(TYPES)]
        asked = [
            tritonclient.http.InferRequestedOutput(it, n % 2 == odd) for n, it in enumerate(names)
        ]
        result = client.raw.infer("echo", inputs, outputs=asked)
        for name in names:
            assert_array_equal(result.as_numpy(name), feed[f"x{name[1:]}"], strict=True)


def test_typed_contents_serve_too(server):
    stub = service_pb2_grpc.GRPCInferenceServiceStub(grpc.insecure_channel(server.grpc))
    request = service_pb2.ModelInferRequest(model_name="double")
    request.inputs.add(name="x", datatype="FP32", shape=[1, 2]).contents.fp32_contents.extend(
        [1, 2]
    )
    assert stub.ModelInfer(request).raw_output_contents == [(2 * ROW).tobytes()]
    request.inputs.add(name="y", datatype="INT8", shape=[1]).contents.int_contents.append(128)
    with pytest.raises(grpc.RpcError, match="not all of its numbers are int8"):
        stub.ModelInfer(request)


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_tens_of_megabytes_pass(client, compression):
    x = np.tile(np.arange(1000, dtype=np.float32), (1000 if compression else 12_000, 1))
    name = "compression_algorithm" if client.is_grpc else "request_compression_algorithm"
    assert_array_equal(client.run("double", x, **{name: compression}), 2 * x)


def test_a_bad_request_names_its_cause(client):
    cases = {
        "no model named": lambda: client.run("none", ROW),
        "is float64, but the model takes float32": lambda: client.run("double", ROW.astype(float)),
        r"has the shape \[2\]": lambda: client.run("double", ROW[0]),
        "needs the parameter sequence_id": lambda: client.run("total", ROW),
        "never started": lambda: client.run("total", ROW, sequence_id=99),
        "missed its deadline": lambda: client.run("double", np.ones((77, 777), "f4"), timeout=1),
        'output "z" is unknown': lambda: client.run(
            "double", ROW, outputs=[client.module.InferRequestedOutput("z")]
        ),
        "classification": lambda: client.run(
            "double", ROW, outputs=[client.module.InferRequestedOutput("y", class_count=1)]
        ),
    }
    for words, call in cases.items():
        with refused(words):
            call()
    assert client.run("double", ROW, priority=1, timeout=10**8).tolist() == [[2, 4]]


def test_sequences_start_from_zeros_and_keep_apart(client):
    for step in range(3):
        for scale, name in enumerate([7, "7", 2**63 - 1], 1):
            position = {"sequence_id": name, "sequence_start": step == 0, "sequence_end": step == 2}
            assert_array_equal(
                client.run("total", scale * ROW, **position), -(step + 1) * scale * ROW
            )
    with refused("has ended"):
        client.run("total", ROW, sequence_id=7)


def test_a_last_request_that_fails_can_be_sent_again(client):
    client.run("total", ROW, sequence_id=8, sequence_start=True)
    with refused("has the shape"):
        client.run("total", ROW[0], sequence_id=8, sequence_end=True)
    assert_array_equal(client.run("total", ROW, sequence_id=8, sequence_end=True), -2 * ROW)
    with refused("has ended"):
        client.run("total", ROW, sequence_id=8)


def test_a_stream_keeps_its_order_and_outlives_a_failure(server):
    client, answers = Client("grpc", server), queue.Queue()
    client.raw.start_stream(lambda result, error: answers.put(error or result.as_numpy("y")[0, 0]))
    for step in range(300):
        inputs = client.inputs({"x": ROW[0] if step == 100 else ROW})
        client.raw.async_stream_infer("total", inputs, sequence_id=5, sequence_start=step == 0)
    found = [answers.get(timeout=60) for _ in range(300)]
    client.raw.stop_stream()
    assert "has the shape" in str(found.pop(100))
    assert found == list(range(-1, -300, -1))


def test_an_idle_stream_keeps_none_of_its_answers(tmp_path):
    with serving(*model_flags(tmp_path, widen=WIDEN)) as server:
        clients, answers, memory = [Client("grpc", server) for _ in range(8)], queue.Queue(), []
        for client in clients:
            client.raw.start_stream(lambda result, error: answers.put(error))
            feed = {"x": np.float32([1]), "n": np.int64([10 << 20])}
            client.raw.async_stream_infer("widen", client.inputs(feed))
            assert answers.get(timeout=60) is None
            memory.append(server.resident_mib())
        # Each answer has 40 MiB.
        wait_until(lambda: server.resident_mib() < memory[1] + 100)
        for client in clients:
            client.raw.stop_stream()


def test_statistics_and_metrics_count_requests(server, client):
    def counts():
        (stats,) = client.get("get_inference_statistics", ODD_NAME)["model_stats"]
        totals = [stats["inference_stats"][it].get("count", 0) for it in ["success", "fail"]]
        return np.array([stats.get("execution_count", 0), *totals], int)

    before = counts()
    client.run(ODD_NAME, ROW)
    with refused("shape"):
        client.run(ODD_NAME, ROW[0])
    assert (counts() - before).tolist() == [1, 1, 1]
    labels = r'{model="a \"b\\ é",version="1"}'
    for name in ["nv_inference_request_success", "gpulanes_request_duration_seconds_count"]:
        assert server.metric(name + labels) == counts()[1]
    assert server.metric("gpulanes_memory_limit_bytes") > 0


def test_a_token_is_needed_for_all_but_health(tmp_path, transport):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfsecret\r\n")
    with serving(*model_flags(tmp_path, double=DOUBLE), f"--token-file={tmp_path}/token") as server:
        client = Client(transport, server)
        assert client.raw.is_server_ready() and server.call("GET /metrics")[0] == 401
        assert server.call("POST /v2/models/double/infer", bytes(8 << 20))[0] == 401
        for headers, words in [({}, "is needed"), ({"authorization": "Bearer secre"}, "wrong")]:
            with refused(words):
                client.run("double", ROW, headers=headers)
        assert client.run("double", ROW, headers={"authorization": "bearer secret"}).any()


def test_sequences_are_limited_and_expire(tmp_path, transport):
    flags = ["--state=total:old=new", "--max-sequences=1", "--sequence-timeout=3"]
    with serving(*model_flags(tmp_path, total=TOTAL), *flags) as server:
        client = Client(transport, server)
        for _ in range(2):
            assert_array_equal(client.run("total", ROW, sequence_id=1, sequence_start=True), -ROW)
        with refused("1 sequence"):
            client.run("total", ROW, sequence_id=2, sequence_start=True)
        wait_until(lambda: server.metric("gpulanes_sequences") == 0)
        with refused("was idle"):
            client.run("total", ROW, sequence_id=1)
        assert_array_equal(client.run("total", ROW, sequence_id=2, sequence_start=True), -ROW)


def test_loading_stays_inside_the_repository_and_drops_no_request(tmp_path, transport):
    folder = tmp_path / "repository"
    write_model(folder / "m/2/model.onnx", DOUBLE)
    outside = write_model(tmp_path / "outside/1/model.onnx", DOUBLE)
    (folder / "link").symlink_to(outside.parents[1])
    (folder / "empty").mkdir()
    with serving(f"--model-repository={folder}", "--allow-loading") as server:
        client, done = Client(transport, server), threading.Event()
        cases = {"../outside": "no model|no route", "link": "leaves the repo", "empty": "a version"}
        for name, words in cases.items():
            with refused(words):
                client.raw.load_model(name)
        with refused("takes no configuration"):
            client.raw.load_model("m", config="{}")

        def keep_asking():
            own, seen = Client(transport, server), {2.0}
            while not done.is_set() or 1 not in seen:
                seen.add(float(own.run("m", ROW)[0, 0]))
            return seen

        with ThreadPoolExecutor(1) as pool:
            asking = pool.submit(keep_asking)
            try:
                newer = write_model(folder / "m/10/model.onnx", DOUBLE.replace("Add", "Mul"))
                for _ in range(5):
                    client.raw.load_model("m")
                newer.write_text("broken")
                with refused("."):
                    client.raw.load_model("m")
            finally:
                done.set()
            assert asking.result(60) == {1, 2}
        assert client.raw.is_model_ready("m", "10")
        client.raw.unload_model("m")
        with refused("is unloaded"):
            client.run("m", ROW)


@pytest.mark.parametrize("page", ["README.md", "docs/serving.md"])
def test_the_manuals_client_runs(server, page):
    code = (ROOT / page).read_text().split("```python\n")[-1].split("```")[0]
    names = {}
    exec(code.replace("127.0.0.1:8000", server.http), names)  # noqa: S102
    assert names["y"].tolist() == [[2] * 16]
