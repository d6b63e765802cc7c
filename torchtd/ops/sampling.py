"""Branch-free draws from many discrete distributions."""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from torchtd.ops.noise import Noise

BITS = 53


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Distributions over runs of adjacent outcomes: row r chooses among first[r] .. first[r + 1] - 1."""

    first: Tensor
    below: Tensor  # for each outcome, the chance of an earlier one in its row, in units of 2**-BITS
    longest: int
    regular: bool  # every row has `longest` outcomes
    even: bool  # and they are equally likely

    @classmethod
    def of(cls, lengths: np.ndarray, probability: np.ndarray) -> "Sampler":
        first = np.concatenate([[0], np.cumsum(lengths)])
        units = np.round(probability * 2.0**BITS).astype(np.int64)
        before = np.cumsum(units) - units  # may wrap around, which the difference below undoes exactly
        below = before - np.repeat(before[first[:-1]], lengths)
        regular = bool(lengths.min() == lengths.max())
        even = regular and bool(units.min() == units.max())
        return cls(torch.from_numpy(first), torch.from_numpy(below), int(lengths.max()), regular, even)

    def draw(self, row: Tensor, noise: Noise, purpose: str) -> Tensor:
        """The number of the outcome that each environment draws from its row."""
        if self.longest == 1:
            return row
        if self.even:
            return row * self.longest + noise.integer(self.longest, purpose)
        outcome = row * self.longest if self.regular else self.first[row]
        last = (outcome + self.longest if self.regular else self.first[row + 1]) - 1
        draw = noise.bits(BITS, purpose)
        for power in reversed(range((self.longest - 1).bit_length())):
            further = torch.minimum(outcome + 2**power, last)
            outcome = torch.where(self.below[further] <= draw, further, outcome)
        return outcome
