"""Signals, exits, forks and the package's own files."""

import inspect
import subprocess
import sys

import gpulanes
import pytest
from support import in_new_interpreter


@pytest.mark.parametrize("wait", ["double.run(feed)", "double.submit(feed).wait()"])
def test_ctrl_c_interrupts_a_wait(device, wait):
    code = f"""
        import signal, support
        double = support.gated(gpulanes.Runtime(sys.argv[1]))
        feed = {{"x": support.ROW}}
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            {wait}
        except KeyboardInterrupt:
            futures = [double.submit(feed) for _ in range(3)]
            print(futures[0].wait()[0])
    """
    assert in_new_interpreter(code, device) == "[[2. 4.]]"


def test_the_interpreter_exits_cleanly_with_work_queued(device):
    code = """
        import support, threading
        rt = gpulanes.Runtime(sys.argv[1])
        held = support.gated(rt).submit({"x": support.ROW})
        double, started = gpulanes.Model(rt, support.DOUBLE), threading.Barrier(5)
        def work():
            double.run({"x": support.ROW})
            started.wait()
            while True:
                double.run({"x": rt.from_dlpack(support.ROW.copy())})
        for _ in range(4):
            threading.Thread(target=work, daemon=True).start()
        started.wait()
        x = rt.from_dlpack(np.zeros((256, 256), np.float32))
        shared = np.from_dlpack(x, device="cpu")
        futures = [double.submit({"x": np.zeros((1, n), np.float32)}) for n in range(1, 30)]
        for _ in range(500):
            x = rt.gemm(x, x)
        print("queued")
    """
    for _ in range(3):
        assert in_new_interpreter(code, device) == "queued"


def test_use_after_a_fork_is_an_error_and_the_parent_goes_on(device):
    code = """
        import os, support, warnings
        warnings.simplefilter("ignore")
        gpulanes.onnxruntime.install(sys.argv[1])
        rt, feed = gpulanes.shared_runtime(sys.argv[1]), {"x": support.ROW}
        session, double = gpulanes.InferenceSession(support.DOUBLE), support.gated(rt)
        tensor, future = rt.from_dlpack(support.ROW.copy()), double.submit(feed)
        if not (child := os.fork()):
            calls = [tensor.numpy, tensor.wait, tensor.read, tensor.__dlpack__, future.wait]
            calls += [rt.stats, rt.flush, rt.trace, rt.shutdown, lambda: rt.neg(tensor)]
            calls += [lambda: session.run(None, feed), lambda: gpulanes.InferenceSession(b"")]
            for call in calls:
                try:
                    sys.exit(f"{call} gave {call()}")
                except gpulanes.Unavailable as error:
                    assert "forked" in str(error)
            future.cancel()
            sys.exit(0)
        print(os.waitpid(child, 0)[1], double.run(feed)[0], future.wait()[0])
    """
    assert in_new_interpreter(code, device) == "0 [[2. 4.]] [[2. 4.]]"


def negated(device):
    return gpulanes.shared_runtime(device).neg([1.5]).numpy().tolist()


def test_spawned_processes_have_runtimes_of_their_own(device):
    code = """
        import multiprocessing, test_processes
        from concurrent.futures import ProcessPoolExecutor
        test_processes.negated(sys.argv[1])
        with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
            print(*pool.map(test_processes.negated, sys.argv[1:] * 2))
    """
    assert in_new_interpreter(code, device) == "[-1.5] [-1.5]"


def test_the_interpreters_own_wheels_are_found(tmp_path):
    (tmp_path / "nvidia/cu13/lib").mkdir(parents=True)
    (tmp_path / "nvidia/cu13/lib/libcublas.so.13").touch()
    code = """
        import os
        os.environ.pop("GPULANES_CUDA_DIR", None)
        sys.path.insert(0, sys.argv[1])
        sys.modules.pop("nvidia", None)
        from gpulanes import _libraries
        print(_libraries.folder())
    """
    assert in_new_interpreter(code, tmp_path) == str(tmp_path / "nvidia")


def test_the_stubs_match_the_native_module(tmp_path):
    pytest.importorskip("mypy")
    command = [sys.executable, "-m", "mypy.stubtest", "gpulanes._native"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_public_item_has_a_docstring():
    for module in [gpulanes, gpulanes.onnxruntime]:
        for item in (getattr(module, name) for name in module.__all__):
            members = vars(item).items() if inspect.isclass(item) else []
            kinds = inspect.isroutine, inspect.isgetsetdescriptor
            public = [it for name, it in members if name[0] != "_" and any(f(it) for f in kinds)]
            assert [it for it in [item, *public] if not it.__doc__] == []
