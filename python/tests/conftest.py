import os

import gpulanes
import pytest


def skip_without_gpu():
    if gpulanes.onnxruntime.get_device() != "GPU":
        assert os.environ.get("GPULANES_REQUIRE_CUDA") != "1", "there is no usable GPU"
        pytest.skip("there is no GPU")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        skip_without_gpu()
    return request.param


@pytest.fixture
def rt(device):
    """A scope on the device's shared runtime, because opening a GPU takes long."""
    scope = gpulanes.shared_runtime(device).scope()
    yield scope
    scope.cancel()


@pytest.fixture
def gpu():
    skip_without_gpu()
    return gpulanes.shared_runtime("cuda")
