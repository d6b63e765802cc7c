import pytest
import torch

import torchtd as td
from tests.support import mock_cuda


@pytest.fixture
def mock(monkeypatch):
    return mock_cuda.install(monkeypatch)


@pytest.fixture(params=["mock", "cuda"])
def on_gpu(request):
    """`td.train` on a CUDA device, or on the host's stand-in for one."""
    if request.param == "mock":
        return lambda *args, **options: mock_cuda.train(*args, **options)[0]
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    return lambda *args, **options: td.train(*args, device="cuda", **options)
