"""Settings that decay over each environment's steps or episodes.

They use only +, -, * and /, which round alike on every engine and in any batch; `pow` and `exp` do not.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from torchtd.errors import SettingError
from torchtd.settings import Setting, Varying, changed, setting, values_of

C = TypeVar("C")


@dataclasses.dataclass(frozen=True)
class Schedule(Varying):
    """Moves from `start` towards `end`, on a time scale of `steps` or of `episodes`."""

    start: Setting = setting(1.0)
    end: Setting = setting(0.0)
    steps: Setting = setting(None, low=0)
    episodes: Setting = setting(None, low=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.steps is None) == (self.episodes is None):
            raise SettingError(f"{type(self).__name__} needs either steps= or episodes=")
        if 0 in values_of(self.episodes if self.steps is None else self.steps):
            raise SettingError(f"the steps or episodes of {type(self).__name__} must be above 0")

    def extremes(self) -> Sequence[Setting]:
        return self.start, self.end

    def remaining(self, time: Tensor) -> Tensor:
        """The share of `start - end` that is left at `time`, which is in units of the time scale."""
        raise NotImplementedError

    def at(self, steps: Tensor, episodes: Tensor) -> Tensor:
        """The value once this many steps and episodes are over."""
        time = episodes / self.episodes if self.steps is None else steps / self.steps
        return self.end + (self.start - self.end) * self.remaining(time)


@dataclasses.dataclass(frozen=True)
class LinearDecay(Schedule):
    """Reaches `end` in a straight line after `steps` or `episodes`, and stays there."""

    def remaining(self, time: Tensor) -> Tensor:
        return (1 - time).clamp(min=0)


@dataclasses.dataclass(frozen=True)
class InverseDecay(Schedule):
    """Decays as 1 / (1 + t), and is half way to `end` after `steps` or `episodes`."""

    def remaining(self, time: Tensor) -> Tensor:
        return 1 / (1 + time)


@dataclasses.dataclass(frozen=True)
class ExponentialDecay(Schedule):
    """Halves its distance to `end` every `steps` or `episodes`."""

    def remaining(self, time: Tensor) -> Tensor:
        time = time.clamp(max=62)
        halvings = time.long()
        exponent = (halvings - time) * math.log(2)
        series = torch.ones_like(time)
        for order in range(17 if time.dtype == torch.float64 else 9, 0, -1):
            series = 1 + series * exponent * (1 / order)
        return series / (torch.ones_like(halvings) << halvings)


def scheduled(component: C, steps: Tensor, episodes: Tensor) -> C:
    """Copy `component` with each schedule's present value in its place."""
    now = {name: part.at(steps, episodes) for name, part in vars(component).items() if isinstance(part, Schedule)}
    return changed(component, now) if now else component
