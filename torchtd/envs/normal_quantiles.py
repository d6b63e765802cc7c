"""Normal noise from a table. `Noise.normal` rounds differently on each engine, and one bit can flip a max."""

import torch
from torch import Tensor

BITS = 16


def normal_quantiles() -> Tensor:
    """To be indexed by `noise.bits(BITS)`."""
    return torch.special.ndtri((torch.arange(2**BITS, dtype=torch.float64) + 0.5) / 2**BITS)
