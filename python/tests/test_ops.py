"""Tensors, ops, recordings, statistics and traces."""

import json

import gpulanes
import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal
from support import ROW

DTYPES = ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?"]


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).uniform(-1, 1, shape).astype(np.float32)


@pytest.mark.parametrize("dtype", DTYPES)
def test_any_array_arrives_whole(rt, dtype):
    whole = (np.arange(120) % 7).astype(dtype).reshape(4, 5, 6)
    read_only = whole.copy()
    read_only.flags.writeable = False
    unaligned = np.frombuffer(b"\0" + whole.tobytes(), dtype, offset=1)
    swapped = whole.astype(whole.dtype.newbyteorder())
    views = [whole.T, whole[::-1, 1::2], whole[:0], whole[1, 2, 3], np.array(whole[1, 2, 3])]
    views += [np.broadcast_to(whole[0, 0], (3, 6)), swapped[..., ::2], swapped[0, 0, 1, ...]]
    for array in [whole, read_only, unaligned, swapped, np.tile(whole, 1000), *views]:
        tensor = rt.upload(array)
        assert (tensor.shape, tensor.dtype) == (array.shape, whole.dtype.name)
        back = tensor.numpy()
        assert back.dtype == whole.dtype and back.flags.writeable
        assert_array_equal(back, array)


@pytest.mark.parametrize("length", [4, 100_000, 5_000_000])
def test_changing_an_array_after_the_call_changes_no_result(rt, length):
    array, tensors = np.empty(length, np.float32), []
    for value in range(4):
        array[:] = value
        tensors.append(rt.neg(array))
    assert [set(np.unique(it.numpy())) for it in tensors] == [{0}, {-1}, {-2}, {-3}]


def test_dtypes_are_named_in_any_usual_way(rt):
    for dtype in ["float16", "f16", np.float16, np.dtype("f2")]:
        assert rt.upload([1, 2], dtype).dtype == rt.full([2], 1, dtype).dtype == "float16"
    for brain in [rt.upload([1.5], "bfloat16"), rt.upload(np.array([1.5], ml_dtypes.bfloat16))]:
        assert brain.dtype == "bfloat16"
        assert_array_equal(brain.numpy(), np.float32([1.5]), strict=True)
    for bad in [np.array(["a"]), np.zeros(1, complex), np.zeros(1, "V2"), [[1], []], None]:
        with pytest.raises(gpulanes.InvalidArgument):
            rt.upload(bad)
    with pytest.raises(gpulanes.InvalidArgument, match="'half'|\"half\""):
        rt.full([1], 0, "half")


def test_element_wise_ops_agree_with_numpy(rt):
    a, b = random(3, 4) + 2, random(4) + 2
    unary = {"neg": -a, "exp": np.exp(a), "log": np.log(a), "sqrt": np.sqrt(a), "tanh": np.tanh(a)}
    for name, expected in (unary | {"sigmoid": 1 / (1 + np.exp(-a)), "copy": a}).items():
        assert_allclose(getattr(rt, name)(a), expected, rtol=1e-5)
    binary = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
    binary |= {"pow": np.power, "minimum": np.minimum, "maximum": np.maximum}
    for name, function in binary.items():
        for pair in [(a, b), (a, 2), (2.5, b)]:
            assert_allclose(getattr(rt, name)(*pair), function(*pair), rtol=1e-5)
    assert_array_equal(rt.relu(a - 2), np.maximum(a - 2, 0))
    assert_array_equal(rt.clip(a, 1.5, b), np.clip(a, 1.5, b))
    assert_array_equal(rt.cast(a, np.int8).numpy(), a.astype(np.int8), strict=True)
    assert_allclose(rt.softmax(a, -1), np.exp(a) / np.exp(a).sum(-1, keepdims=True), rtol=1e-5)
    with pytest.raises(gpulanes.InvalidArgument, match="not exact"):
        rt.add(np.int64([1]), 2**53 + 1)
    with pytest.raises(gpulanes.InvalidArgument, match="not exact"):
        rt.full([1], 2**53 + 1, "int64")


def test_views_share_memory(rt):
    tensor = rt.full([2, 3], 0)
    rt.copy(ROW, out=tensor.permute([-1, 0]).narrow(0, 1, 1))
    assert tensor.reshape([6]).numpy().tolist() == [0, 1, 0, 0, 2, 0]


def test_reshape_infers_one_extent(rt):
    tensor = rt.full([2, 6], 0)
    assert tensor.reshape([-1, 4]).shape == (3, 4)
    for shape in [-1, 5], [-1, -1], [-2, 6], [-1, 0]:
        with pytest.raises(gpulanes.InvalidArgument, match="extent|number of elements"):
            tensor.reshape(shape)


def test_products_and_convolutions_agree_with_numpy(rt):
    a, b, bias = random(2, 5, 8), random(6, 8), random(6)
    assert_allclose(rt.gemm(a, b, transpose_b=True, alpha=2), 2 * a @ b.T, atol=1e-5)
    assert_allclose(rt.gemm(b, b, transpose_a=True), b.T @ b, atol=1e-5)
    assert_allclose(rt.linear(a, b, bias), a @ b.T + bias, atol=1e-5)
    x, weight, residual = random(2, 3, 9, 8), random(6, 3, 3, 3), random(2, 6, 5, 8)
    windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    sums = np.einsum("nchwij,kcij->nkhw", windows[:, :, ::2], weight) + bias[:, None, None]
    found = rt.conv(x, weight, bias, stride=(2, 1), padding=1, residual=residual, relu=True)
    assert_allclose(found, np.maximum(sums + residual, 0), atol=1e-5)
    x, weight = random(1, 4, 9), random(4, 1, 2)
    expected = x[..., :-3] * weight[:, :, 0] + x[..., 3:] * weight[:, :, 1]
    assert_allclose(rt.conv(x, weight, groups=4, dilation=3), expected, atol=1e-5)


def test_an_lstm_takes_pytorchs_names_and_ragged_lengths(rt):
    shapes = {"weight_ih": (16, 3), "weight_hh": (16, 4), "bias_ih": (16,), "bias_hh": (16,)}
    parts = [random(*shape, seed=seed) for seed, shape in enumerate(shapes.values())]
    parameters = {f"{name}_l0": part for name, part in zip(shapes, parts, strict=True)}
    x, lengths, first = random(5, 2, 3), [3, 5], random(1, 2, 4)
    expected, h, c = np.zeros((5, 2, 4)), first[0], -first[0]
    for step in range(5):
        gates = x[step] @ parts[0].T + h @ parts[1].T + parts[2] + parts[3]
        i, f, _, o = np.split(1 / (1 + np.exp(-gates)), 4, axis=1)
        is_live = (step < np.array(lengths))[:, None]
        c = np.where(is_live, f * c + i * np.tanh(gates[:, 8:12]), c)
        h = np.where(is_live, o * np.tanh(c), h)
        expected[step] = h * is_live
    weights = rt.rnn_weights("lstm", parameters)
    for given in [lengths, np.array(lengths), rt.upload(lengths)]:
        found = rt.rnn(x, weights, hidden=first, cell=-first, lengths=given)
        for tensor, array in zip(found, [expected, h[None], c[None]], strict=True):
            assert_allclose(tensor, array, atol=1e-5)
    mistakes = {
        "no parameter": parameters | {"weight": parts[0]},
        r"weight_hh_l0 is \[16, 3\]": parameters | {"weight_hh_l0": parts[0]},
        "bias_hh_l0 is missing": dict(list(parameters.items())[:3]),
    }
    for words, wrong in mistakes.items():
        with pytest.raises(gpulanes.InvalidArgument, match=words):
            rt.rnn_weights("lstm", wrong)


def test_layers_and_directions_follow_from_the_names(rt):
    parameters = {}
    for suffix in ["l0", "l0_reverse", "l1", "l1_reverse"]:
        parameters[f"weight_ih_{suffix}"] = random(12, 3 if "0" in suffix else 8)
        parameters[f"weight_hh_{suffix}"] = random(12, 4)
    output, hidden, cell = rt.rnn(random(5, 2, 3), rt.rnn_weights("gru", parameters))
    assert (output.shape, hidden.shape, cell) == ((5, 2, 8), (4, 2, 4), None)
    assert_array_equal(output.numpy()[-1, :, :4], hidden.numpy()[2])


def test_a_replay_reads_its_inputs_and_what_a_bound_tensor_holds(rt):
    scale, recording = rt.upload(ROW), rt.record()
    x = recording.input([1, 2])
    graph = recording.finish([recording.add(recording.mul(x, scale), ROW)])
    assert graph.tasks >= 2
    before = rt.replay(graph, [ROW])[0]
    rt.copy(10 * ROW, out=scale)
    assert rt.replay(graph, [ROW])[0].numpy().tolist() == [[11, 42]]
    assert before.numpy().tolist() == [[2, 6]]
    for misuse in [lambda: recording.finish([]), x.numpy, lambda: recording.neg(x)]:
        with pytest.raises(gpulanes.InvalidArgument):
            misuse()


def test_statistics_and_traces_count_tasks(device, tmp_path):
    with gpulanes.Runtime(device, lanes=3, urgent_lanes=1) as rt:
        tracing, urgent = rt.trace(), rt.scope(priority="urgent")
        kept = [scope.full([256], 1) for scope in [rt, rt, urgent]]
        rt.flush().wait()
        trace, stats = tracing.finish(), rt.stats()
    trace.save(tmp_path / "trace.json")
    assert trace.tasks == len(kept) and json.loads((tmp_path / "trace.json").read_text())
    assert len(stats["lanes"]) == 3 and stats["live_bytes"] >= 3 * 1024
    assert sum(lane["tasks"] for lane in stats["lanes"] + stats["urgent_lanes"]) == 3
    with pytest.raises(gpulanes.ShutDown):
        rt.full([1], 0)
