"""Sharing memory with NumPy, PyTorch and CuPy."""

import gc
import weakref

import gpulanes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import DOUBLE, ROW, in_new_interpreter, wait_until

# At a GPU's clock rate, this is about 50 µs.
DELAY_CYCLES = 100_000


class Unversioned:
    """A library from before DLPack 1.0."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.mark.parametrize(
    "dtype", ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?"]
)
def test_any_view_comes_and_goes_with_its_values(rt, dtype):
    whole = (np.arange(120) % 7).astype(dtype).reshape(4, 5, 6)
    views = [whole, whole.transpose(1, 2, 0), whole[1:3], whole[::-1, 1::2], whole[:, :0]]
    views += [whole[1, 2, 3, ...], whole[:, None, 2], np.broadcast_to(whole[0, 0], (3, 6))]
    for view in views:
        tensor = rt.from_dlpack(view)
        assert_array_equal(tensor.numpy(), view, strict=True)
        assert_array_equal(np.from_dlpack(tensor, device="cpu"), view, strict=True)


def test_both_directions_share_memory_on_the_cpu():
    array, rt = np.zeros((2, 3), np.float32), gpulanes.shared_runtime("cpu")
    for source in [array.T, Unversioned(array.T)]:
        array[:] = 0
        rt.copy(ROW, out=gpulanes.from_dlpack(source).narrow(0, 1, 1)).wait()
        assert array.tolist() == [[0, 1, 0], [0, 2, 0]]
    tensor = rt.full([2], 1)
    copy = np.from_dlpack(tensor, copy=True)
    np.from_dlpack(tensor)[0] = 5
    assert tensor.numpy().tolist() == np.from_dlpack(Unversioned(tensor)).tolist() == [5, 1]
    assert copy.tolist() == [1, 1]


def test_a_view_that_is_too_large_to_copy_is_refused():
    with pytest.raises(gpulanes.OutOfMemory):
        gpulanes.from_dlpack(np.broadcast_to(np.zeros(1, np.uint8), (1 << 38,)))


def test_read_only_memory_stays_so():
    array = np.frombuffer(bytes(8), np.float32)
    tensor = gpulanes.from_dlpack(array).reshape([1, 2])
    assert not np.from_dlpack(tensor).flags.writeable
    with pytest.raises(gpulanes.InvalidArgument, match="read-only"):
        gpulanes.shared_runtime("cpu").copy(ROW, out=tensor)
    for refused in [tensor.__dlpack__, lambda: gpulanes.from_dlpack([1])]:
        with pytest.raises(gpulanes.ExchangeError):
            refused()


def test_memory_lives_as_long_as_either_side_has_it_and_no_longer():
    rt, array = gpulanes.Runtime("cpu"), np.ones(1000, np.float32)
    watched, back = weakref.ref(array), np.from_dlpack(rt.from_dlpack(array))
    del array
    gc.collect()
    assert watched() is not None and back.sum() == 1000
    del back
    wait_until(lambda: watched() is None)

    unused, kept = rt.full([1 << 20], 1).__dlpack__(), np.from_dlpack(rt.full([1000], 2))
    assert rt.stats()["live_bytes"] >= 4 << 20
    del unused
    wait_until(lambda: rt.stats()["live_bytes"] < 4 << 20)
    rt.shutdown()
    assert kept.sum() == 2000


def test_pytorch_shares_tensors_of_any_layout(rt, device):
    torch = pytest.importorskip("torch")
    for dtype in [torch.float32, torch.bfloat16, torch.int64]:
        whole = torch.arange(120, device=device).to(dtype).reshape(2, 3, 4, 5)
        dense = [whole, whole.contiguous(memory_format=torch.channels_last), whole[1], whole.mT]
        for view in [*dense, whole[..., 1::2], whole[:1].expand(3, -1, -1, -1), whole[:0]]:
            tensor = rt.from_dlpack(view)
            assert torch.equal(torch.from_dlpack(rt.neg(tensor)), -view)
            is_shared = torch.from_dlpack(tensor).data_ptr() == view.data_ptr()
            assert is_shared or not any(view is it for it in dense)


def test_a_delayed_side_stream_hands_over_in_both_directions(gpu):
    torch = pytest.importorskip("torch")
    double, side, reader = gpulanes.Model(gpu, DOUBLE), torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(reader):
        wrong = torch.zeros((), dtype=torch.int64, device="cuda")
    for number in range(10_000):
        with torch.cuda.stream(side):
            x = torch.empty((4, 1024), device="cuda")
            torch.cuda._sleep(DELAY_CYCLES)
            (y,) = double.run_on_device({"x": gpulanes.from_dlpack(x.fill_(number))})
        with torch.cuda.stream(reader):
            # Both sides let go of their tensors while the delayed kernels still need them.
            back = torch.from_dlpack(y)
            torch.cuda._sleep(2 * DELAY_CYCLES)
            wrong += (back != 2 * number).sum()
        del x, y, back
    torch.cuda.synchronize()
    assert wrong.item() == 0


def test_the_host_waits_for_neither_hand_over(gpu):
    torch = pytest.importorskip("torch")
    double, side = gpulanes.Model(gpu, DOUBLE), torch.cuda.Stream()
    with torch.cuda.stream(side):
        x = torch.zeros((1, 2), device="cuda").fill_(1)
        double.warm_up({"x": x})
        # The first round loads what the second needs, which may wait for the GPU.
        for cycles in [1, 40_000 * DELAY_CYCLES]:
            torch.cuda._sleep(cycles)
            back = torch.from_dlpack(double.run_on_device({"x": x})[0])
        assert not side.query()
        assert back.tolist() == [[2, 2]]


def test_cupy_shares_tensors(gpu):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.asarray(np.arange(12, dtype=np.float32).reshape(3, 4)).T
        back = cupy.from_dlpack(gpu.mul(x, 2))
        assert cupy.from_dlpack(gpulanes.from_dlpack(x)).data.ptr == x.data.ptr
        assert_array_equal(back.get(), 2 * x.get())


def test_the_libraries_that_pytorch_has_loaded_serve_too(gpu):
    pytest.importorskip("torch")
    code = """
        import torch
        torch.backends.cudnn.allow_tf32 = False
        x, weight = torch.randn(1, 8, 9, 9, device="cuda"), torch.randn(8, 8, 3, 3, device="cuda")
        expected = torch.conv2d(x, weight)
        found = torch.from_dlpack(gpulanes.Runtime("cuda").conv(x, weight))
        print(torch.allclose(found, expected, atol=1e-3))
    """
    assert in_new_interpreter(code) == "True"
