import matplotlib
import pytest

matplotlib.use("Agg")


@pytest.fixture(params=["fused", "tensor"])
def engine(request):
    return request.param
