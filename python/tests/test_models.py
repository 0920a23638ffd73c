"""Models and streams, their errors, and waiting for them from threads and under asyncio."""

import asyncio
import gc
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import gpulanes
import numpy as np
import pytest
from support import DOUBLE, PAIR, ROW, gated, model, wait_until

TOTAL = model("""total (float[1, 2] x, float[1, 2] old) => (float[1, 2] y, float[1, 2] new) {
    new = Add(x, old)
    y = Neg(new)
}""")


def test_every_way_to_run_gives_the_same_values(rt):
    pair = gpulanes.Model(rt, bytearray(PAIR), dtype="float16")
    feed = {"x": rt.upload(ROW), "y": [[3, 4]]}
    pair.warm_up(feed)

    async def awaited():
        tensors = await pair.submit_on_device(feed)
        return [await pair.submit(feed), [await (await it).read() for it in tensors]]

    runs = [pair.run(feed), pair.submit(feed).wait(), *asyncio.run(awaited())]
    runs += [[it.wait() for it in pair.run_on_device(feed)]]
    for outputs in runs:
        assert [np.asarray(it).tolist() for it in outputs] == [[[4, 6]], [[3, 8]]]
    assert [it.name for it in pair.with_outputs(["product"]).outputs] == ["product"]
    assert (pair.inputs[0].dtype, pair.outputs[1].shape) == ("float32", ["n", None])


def test_a_stream_keeps_its_state_and_the_order_of_its_calls(rt):
    streams = gpulanes.Model(rt, TOTAL).streams([("new", "old", [[0, 0]])], limit=1)
    stream = streams.open()
    futures = [stream.submit({"x": ROW}) for _ in range(20)]
    assert stream.run({"x": ROW})[0].tolist() == [[-21, -42]]
    assert [it.wait()[0][0, 0] for it in futures] == list(range(-1, -21, -1))
    stream.set_state([stream.state()[0] + 1])
    with pytest.raises(gpulanes.DeadlineExceeded):
        stream.within(rt.scope(timeout=0)).run({"x": ROW})
    assert stream.run({"x": ROW})[0].tolist() == [[-23, -45]]
    stream.reset()
    assert stream.state()[0].tolist() == [[0, 0]]
    with pytest.raises(gpulanes.TooManyStreams) as raised:
        streams.open()
    assert raised.value.limit == 1
    del stream, raised
    assert streams.open().run({"x": ROW})[0].tolist() == [[-1, -2]]


def test_waiting_threads_release_the_gil_and_share_a_batch(rt):
    double = gated(rt)

    def run_two():
        with ThreadPoolExecutor(2) as pool:
            outputs = list(pool.map(lambda it: double.run({"x": it * ROW})[0].tolist(), [1, 2]))
        assert outputs == [[[2, 4]], [[4, 8]]]
        return double.stats()["batches"]

    # Runs go one by one until the graph for their batch has been made.
    wait_until(lambda: 2 in run_two())


def test_changing_an_array_after_submit_changes_no_result(rt):
    double, row = gated(rt), ROW.copy()
    first = double.submit({"x": row})
    row[:] = 7
    assert not first.done()
    assert double.run({"x": row})[0].tolist() == [[14, 14]]
    assert first.wait()[0].tolist() == [[2, 4]]


async def awaiting(future):
    return await future


@pytest.mark.parametrize(("is_wrapped", "steps"), [(True, 1), (False, 1), (False, 0)])
def test_cancelling_an_asyncio_task_cancels_its_work(rt, is_wrapped, steps):
    double = gated(rt)

    async def main():
        future = double.submit({"x": ROW})
        task = asyncio.create_task(awaiting(future) if is_wrapped else future)
        # The loop runs the task up to its wait, and is itself not blocked by that.
        for _ in range(steps):
            await asyncio.sleep(0)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        with pytest.raises(gpulanes.Cancelled):
            await future
        return await asyncio.gather(*[double.submit({"x": it * ROW}) for it in [1, 2]])

    assert [it[0].tolist() for it in asyncio.run(main())] == [[[2, 4]], [[4, 8]]]
    assert sum(size * count for size, count in double.stats()["batches"].items()) == 2


def test_a_scope_gives_runs_its_priority_deadline_and_cancellation(rt):
    double = gated(rt)
    assert double.within(rt.scope(priority="urgent")).run({"x": ROW})[0].tolist() == [[2, 4]]
    with pytest.raises(gpulanes.DeadlineExceeded):
        double.within(rt.scope(timeout=0.01)).run({"x": ROW})
    with pytest.raises(KeyError), rt.scope() as scope:
        future = double.within(scope).submit({"x": ROW})
        raise KeyError
    for cancelled in [future.wait, lambda: scope.neg(ROW)]:
        with pytest.raises(gpulanes.Cancelled):
            cancelled()


def test_many_tasks_on_several_loops_get_their_own_results(rt):
    double = gpulanes.Model(rt, DOUBLE)

    async def client(number):
        for call in range(20):
            (found,) = await double.submit({"x": [[number, call]]})
            assert found.tolist() == [[2 * number, 2 * call]]
        return number

    async def clients():
        return await asyncio.gather(*map(client, range(64)))

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: asyncio.run(clients()), range(3))) == [list(range(64))] * 3


def test_an_event_loop_that_has_ended_keeps_no_descriptor():
    double = gated(gpulanes.shared_runtime("cpu"))

    async def main():
        await asyncio.gather(double.submit({"x": ROW}), double.submit({"x": ROW}))

    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(20):
        asyncio.run(main())
    wait_until(lambda: gc.collect() >= 0 and len(os.listdir("/proc/self/fd")) <= before + 2)


def test_errors_have_their_class_and_their_values(tmp_path):
    rt = gpulanes.Runtime("cpu", memory_limit=8 << 20)
    odd = model("odd (float[1] x) => (float[1] y) { y = NoSuchOp(x) }")
    pair, missing = gpulanes.Model(rt, PAIR), tmp_path / "none.onnx"
    cases = [
        (lambda: rt.full([1 << 30], 0), gpulanes.OutOfMemory, {"limit": 8 << 20}),
        (lambda: rt.gemm(ROW, ROW), gpulanes.InvalidArgument, {"name": "gemm"}),
        (lambda: pair.run({"x": ROW}), gpulanes.InvalidArgument, {"name": "y"}),
        (lambda: pair.submit({"z": ROW}).wait(), gpulanes.InvalidArgument, {"name": "z"}),
        (lambda: pair.run([ROW, ROW]), gpulanes.InvalidArgument, {"name": None}),
        (lambda: gpulanes.Model(rt, missing), gpulanes.UnreadableFile, {"path": missing}),
        (lambda: gpulanes.Model(rt, b"text"), gpulanes.InvalidModel, {}),
        (lambda: gpulanes.Model(rt, odd), gpulanes.Unsupported, {}),
        (lambda: gpulanes.Runtime("cuda:99"), gpulanes.Unavailable, {}),
        (lambda: gpulanes.Runtime("tpu"), gpulanes.InvalidArgument, {}),
        (lambda: rt.scope(timeout=float("nan")), gpulanes.InvalidArgument, {}),
    ]
    for call, kind, values in cases:
        with pytest.raises(kind) as raised:
            call()
        # An error survives the way from a worker process.
        error = pickle.loads(pickle.dumps(raised.value))
        assert type(error) is kind and str(error) == str(raised.value)
        assert {name: getattr(error, name) for name in values} == values
    assert rt.scope(timeout=float("inf")).neg(ROW).numpy().tolist() == [[-1, -2]]


def test_a_list_takes_the_type_that_the_model_declares(rt):
    negate = gpulanes.Model(rt, model("negate (bfloat16[1] x) => (bfloat16[1] y) { y = Neg(x) }"))
    assert negate.run({"x": [1.5], "left out": None})[0].tolist() == [-1.5]
