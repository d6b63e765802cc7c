"""Counter-based noise: each draw is a pure function of (seed, environment index, step, purpose).

Each (seed, environment, purpose) names one SplitMix64 stream (Steele, Lea and Flood, 2014), read at the step.
"""

import dataclasses
import functools
import hashlib
import math

import torch
from torch import Tensor

from torchtd.ops.primitives import hashed


def _signed(bits: int) -> int:
    return (bits + 2**63) % 2**64 - 2**63


GOLDEN_GAMMA = _signed(0x9E3779B97F4A7C15)


def _top(bits: Tensor, count: int) -> Tensor:
    # torch has no logical shift
    return (bits >> (64 - count)) & (2**count - 1)


def mix(bits: Tensor) -> Tensor:
    """SplitMix64's output function."""
    bits = (bits ^ _top(bits, 34)) * _signed(0xBF58476D1CE4E5B9)
    bits = (bits ^ _top(bits, 37)) * _signed(0x94D049BB133111EB)
    return bits ^ _top(bits, 33)


def _draw(counter: Tensor, offset: int, count: int) -> Tensor:
    return _top(mix(counter + offset), count)


def stream_keys(seeds: Tensor, envs: Tensor) -> Tensor:
    """One key for each pair of a seed and an environment index."""
    return mix(mix((seeds + 1) * GOLDEN_GAMMA) + (envs + 1) * GOLDEN_GAMMA)


@functools.cache
def _offset(purpose: str) -> int:
    return int.from_bytes(hashlib.blake2b(purpose.encode(), digest_size=8).digest(), "little", signed=True)


@dataclasses.dataclass(frozen=True)
class Noise:
    """The random numbers of one step, one for each environment. The same purpose gives the same draw."""

    counter: Tensor
    dtype: torch.dtype = torch.float32
    scope: str = ""

    @classmethod
    def from_seed(
        cls, seed: int, envs: int, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu"
    ) -> "Noise":
        """The noise that `td.train` gives this seed's environments at step 0."""
        return cls(stream_keys(torch.tensor(seed, device=device), torch.arange(envs, device=device)), dtype)

    def __len__(self) -> int:
        return len(self.counter)

    def after(self, steps: int | Tensor = 1) -> "Noise":
        """The noise of a later step."""
        jump = steps * GOLDEN_GAMMA
        return Noise(self.counter + (_signed(jump) if isinstance(jump, int) else jump), self.dtype, self.scope)

    def within(self, scope: str) -> "Noise":
        """The same step's noise, with purposes that cannot collide with those outside `scope`."""
        return Noise(self.counter, self.dtype, f"{self.scope}{scope}/")

    def branch(self, number: Tensor) -> "Noise":
        """Noise of its own for each round of a loop within the step."""
        return Noise(stream_keys(self.counter, number.long()), self.dtype, self.scope)

    def bits(self, count: int, purpose: str = "") -> Tensor:
        """Whole numbers below 2**count, for a count of up to 63."""
        return hashed(_draw, self.counter, _offset(self.scope + purpose), count)

    def uniform(self, purpose: str = "") -> Tensor:
        """Real numbers in [0, 1)."""
        if self.dtype == torch.float64:
            return self.bits(53, purpose).to(self.dtype) * 2.0**-53
        return self.bits(24, purpose).int().to(self.dtype) * 2.0**-24

    def integer(self, high: int | Tensor, purpose: str = "") -> Tensor:
        """Whole numbers from 0 to high - 1, for `high` up to 2**31."""
        return (self.bits(32, purpose) * high) >> 32

    def normal(self, purpose: str = "") -> Tensor:
        """Standard normal numbers, by Box and Muller's method."""
        radius = torch.sqrt(-2 * torch.log(1 - self.uniform(f"{purpose}/radius")))
        return radius * torch.cos(2 * math.pi * self.uniform(f"{purpose}/angle"))

    def full(self, value: float) -> Tensor:
        """`value` for every environment, as for a fixed start state. An int gives int64."""
        dtype = torch.bool if isinstance(value, bool) else self.dtype if isinstance(value, float) else torch.int64
        return torch.full_like(self.counter, value, dtype=dtype)
