import os

import matplotlib
import pytest
import torch

matplotlib.use("Agg")
if "PYTEST_XDIST_WORKER" in os.environ:  # torch's threads spin while they wait, and would starve the other workers
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(params=["fused", "tensor"])
def engine(request):
    return request.param
