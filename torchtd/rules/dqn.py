import dataclasses
from typing import ClassVar

from torch import Tensor

from torchtd.config.checks import check_flag
from torchtd.config.component import option, setting
from torchtd.config.sweep import Setting
from torchtd.features import MLP
from torchtd.optimizers import Adam
from torchtd.policies import draw, greedy
from torchtd.rules.base import Defaults, Rule, Transition
from torchtd.rules.exploration import falling_epsilon
from torchtd.rules.q_learning import QLearning
from torchtd.rules.replay import Lagged, Replaying, period_field, size_field


@dataclasses.dataclass(frozen=True)
class _Double(QLearning):
    """The network chooses the next action, and its target network values it. van Hasselt, Guez and Silver (2016)."""

    def bootstrap(self, t: Transition, values: Lagged) -> Tensor:  # type: ignore[override]
        return values.read(t.next_obs, draw(greedy(values.online.read_all(t.next_obs)), t.noise))


PLAIN, DOUBLE = QLearning(), _Double()


@dataclasses.dataclass(frozen=True)
class DQN(Replaying):
    """Q-learning with replay and a target network, and by default an MLP and Adam. Mnih et al. (2015)."""

    control: ClassVar[bool] = True

    alpha: Setting = setting(5e-4, low=0, help="step size")
    buffer: int = size_field("buffer", 50_000)
    batch: int = size_field("batch", 64)
    every: Setting = period_field("every", 8)
    warmup: Setting = period_field("warmup", 0)
    refresh: Setting = period_field("refresh", 500)
    double: bool = option(False, "let the network, and not its target, choose the next action", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["double"] = check_flag("double", self.double)

    @property
    def inner(self) -> Rule:
        return (DOUBLE if self.double else PLAIN).with_settings(alpha=self.alpha, gamma=self.gamma)

    def defaults(self, steps: int | None, episodes: int | None) -> Defaults:
        super().defaults(steps, episodes)
        return Defaults(MLP(hidden=(64, 64)), Adam(), falling_epsilon(0.05, 0.2, steps, episodes))
