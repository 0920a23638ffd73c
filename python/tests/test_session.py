"""`InferenceSession` and the stand-in module, beside the real onnxruntime."""

import queue
from concurrent.futures import ThreadPoolExecutor

import gpulanes
import numpy as np
import onnxruntime
import pytest
from gpulanes import onnxruntime as ours
from numpy.testing import assert_array_equal
from support import DOUBLE, PAIR, ROW, in_new_interpreter, model

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
MIXED = model("""mixed (int32[?] i, int64 n, bool[1] b, double[1] d = {2}) => (int64[?] y, bool[1] c, double[1] e) {
    wide = Cast<to = 7>(i)
    y = Mul(wide, n)
    c = Not(b)
    e = Neg(d)
}""")


@pytest.fixture
def providers(device):
    return [CUDA if device == "cuda" else CPU]


def described(session):
    lists = [session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()]
    meta = session.get_modelmeta()
    ports = [[(it.name, it.type, it.shape) for it in ports] for ports in lists]
    return ports, meta.custom_metadata_map, meta.graph_name, meta.producer_name


def test_a_session_answers_as_onnxruntime_does(providers, tmp_path):
    mixed = {"i": [1, 2], "n": np.array(2**40), "b": np.array([True])}
    cases = [
        (MIXED, None, mixed),
        (MIXED, ["e", "y", "e"], mixed | {"d": np.array([5.0])}),
        # The two inputs give one name to unequal dimensions.
        (PAIR, [], {"x": ROW, "y": np.ones((3, 2), np.float32)}),
    ]
    for source, names, feed in cases:
        (path := tmp_path / "modèle.onnx").write_bytes(source)
        real = onnxruntime.InferenceSession(source, providers=[CPU])
        for given in [source, path, str(path)]:
            session = gpulanes.InferenceSession(given, providers=providers)
            assert session.get_providers()[0] == providers[0]
            assert source is PAIR or described(session) == described(real)
            for found, expected in zip(
                session.run(names, feed), real.run(names, feed), strict=True
            ):
                assert_array_equal(found, expected, strict=True)
                assert found.flags.writeable
    assert session.get_modelmeta().custom_metadata_map == {"alphabet": "abc"}


@pytest.mark.parametrize("module", [onnxruntime, ours])
def test_mistakes_raise_onnxruntimes_classes(module, tmp_path):
    state = module.capi.onnxruntime_pybind11_state
    session = module.InferenceSession(DOUBLE, providers=[CPU])
    cases = [
        (ValueError, lambda: session.run(None, {})),
        (state.InvalidArgument, lambda: session.run(None, {"x": ROW, "z": ROW})),
        (state.InvalidArgument, lambda: session.run(None, {"x": ROW.astype(float)})),
        (state.InvalidArgument, lambda: session.run(None, {"x": ROW[0]})),
        (state.InvalidArgument, lambda: session.run(["z"], {"x": ROW})),
        (state.NoSuchFile, lambda: module.InferenceSession(tmp_path / "none.onnx")),
        (state.InvalidProtobuf, lambda: module.InferenceSession(b"text")),
    ]
    for kind, call in cases:
        with pytest.raises(kind):
            call()


@pytest.mark.parametrize("module", [onnxruntime, ours])
def test_the_other_ways_to_run_work(module):
    options = module.SessionOptions()
    options.intra_op_num_threads = 2
    session, feed = module.InferenceSession(DOUBLE, options, [CPU]), {"x": ROW}
    answers, run_options = queue.Queue(), module.RunOptions()
    session.run_async(["y"], feed, lambda *all: answers.put(all), 7)
    outputs, user_data, error = answers.get(timeout=30)
    assert (outputs[0].tolist(), user_data, error) == ([[2, 4]], 7, "")
    value = module.OrtValue.ortvalue_from_numpy(ROW)
    (wrapped,) = session.run_with_ort_values(None, {"x": value}, run_options)
    assert (wrapped.numpy().tolist(), wrapped.data_type()) == ([[2, 4]], "tensor(float)")
    binding, target = session.io_binding(), np.zeros_like(ROW)
    binding.bind_cpu_input("x", ROW)
    binding.bind_ortvalue_output("y", module.OrtValue.ortvalue_from_numpy(target))
    session.run_with_iobinding(binding)
    assert binding.copy_outputs_to_cpu()[0].tolist() == target.tolist() == [[2, 4]]
    with pytest.raises(Exception, match="shape|size|the array is"):
        value.update_inplace(ROW[:, :1])
    assert session._providers == [CPU] and session._model_path is None
    run_options.terminate = True
    with pytest.raises(module.capi.onnxruntime_pybind11_state.Fail):
        session.run(None, feed, run_options)


def test_options_that_tune_are_accepted_and_the_others_refused():
    options = ours.SessionOptions()
    options.graph_optimization_level = ours.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena, options.log_severity_level = False, 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.set_denormal_as_zero", "0")
    session = ours.InferenceSession(DOUBLE, options, [(CPU, {"arena_extend_strategy": "kSame"})])
    assert session.run(None, {"x": ROW})[0].tolist() == [[2, 4]]
    options.optimized_model_filepath = "optimised.onnx"
    refused = [
        lambda: options.add_session_config_entry("optimization.enable_gelu_approximation", "1"),
        lambda: options.add_initializer("w", ROW),
        lambda: options.register_custom_ops_library("ops.so"),
        lambda: session.io_binding().bind_output("y", buffer_ptr=64),
        lambda: ours.InferenceSession(DOUBLE, options),
    ]
    for call in refused:
        with pytest.raises(gpulanes.Unsupported):
            call()
    with pytest.raises(AttributeError):
        options.intra_op_threads = 1


def test_only_a_gpu_that_is_in_use_is_claimed():
    with pytest.warns(UserWarning, match="CoreMLExecutionProvider is not available"):
        session = ours.InferenceSession(DOUBLE, providers=["CoreMLExecutionProvider", CPU, CUDA])
    assert session.get_providers() == [CPU]
    has_gpu = gpulanes.shared_runtime().device != "cpu"
    assert (CUDA in ours.InferenceSession(DOUBLE).get_providers()) == has_gpu
    assert (CUDA in ours.get_available_providers()) == (ours.get_device() == "GPU") == has_gpu


def test_a_subclass_serves_many_threads_on_the_shared_runtime(providers, device):
    class Doubler(ours.InferenceSession):
        def __init__(self):
            super().__init__(DOUBLE, providers=providers)
            self._model = self._runtime = self._options = None

    def tasks():
        return sum(lane["tasks"] for lane in gpulanes.shared_runtime(device).stats()["lanes"])

    session, before = Doubler(), tasks()
    with ThreadPoolExecutor(16) as pool:
        found = pool.map(lambda it: session.run(["y"], {"x": it * ROW})[0][0, 0], range(2000))
        assert list(found) == list(range(0, 4000, 2))
    assert tasks() > before
    batches = session.gpulanes_model.stats()["batches"]
    assert sum(size * count for size, count in batches.items()) >= 2000


@pytest.mark.parametrize("first", ["import onnxruntime", "pass"])
def test_install_sets_the_device_and_dtype_of_every_session(device, first):
    code = f"""
        {first}
        gpulanes.onnxruntime.install(sys.argv[1], "float16")
        import importlib.util, onnxruntime, support
        from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
        assert InvalidArgument is gpulanes.InvalidArgument and onnxruntime is gpulanes.onnxruntime
        assert importlib.util.find_spec("onnxruntime")
        session = onnxruntime.InferenceSession(support.DOUBLE, providers=[{CPU!r}])
        print(session.get_providers()[0], session.run(None, {{"x": np.float16([[1.5]])}})[0])
    """
    assert in_new_interpreter(code, device) == f"{CUDA if device == 'cuda' else CPU} [[3.]]"


def test_the_module_also_works_when_put_into_sys_modules_by_hand():
    code = """
        sys.modules["onnxruntime"] = gpulanes.onnxruntime
        from onnxruntime import InferenceSession
        from onnxruntime.capi.onnxruntime_pybind11_state import NoSuchFile
        try:
            InferenceSession("no such file", providers=["CPUExecutionProvider"])
        except NoSuchFile as error:
            print(error.path)
    """
    assert in_new_interpreter(code) == "no such file"
