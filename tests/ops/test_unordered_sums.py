import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from torchtd.ops import unordered_sums


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_fixed_point_sums_are_accurate_in_any_order(dtype):
    rng, info = np.random.default_rng(0), torch.finfo(dtype)
    scales = torch.tensor([1, info.max / 1e4, info.tiny / 64, 1e-9, 0, math.inf], dtype=dtype)
    index = torch.from_numpy(rng.integers(len(scales), size=(1, 3000)))
    amount, sums = torch.from_numpy(rng.normal(0.5, size=index.shape)).to(dtype) * scales[index], []
    for order in torch.arange(3000), torch.from_numpy(rng.permutation(3000)):
        sums.append(torch.zeros(1, len(scales), dtype=dtype))
        unordered_sums.accumulate(sums[-1], index[:, order], amount[:, order])
    assert sums[0][0, -1].isnan()
    assert torch.equal(sums[0][0, :-1], sums[1][0, :-1])
    exact = [math.fsum(amount[index == entry].tolist()) for entry in range(len(scales) - 1)]
    assert_allclose(sums[0][0, :-1], exact, rtol=2 * info.eps)
