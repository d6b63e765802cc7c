import dataclasses

import numpy as np
import torch
from torch import Tensor

from torchtd.config.checks import check_count
from torchtd.config.component import derived, option, setting
from torchtd.config.sweep import Setting
from torchtd.envs.base import Environment
from torchtd.envs.finite import FiniteMDP
from torchtd.envs.normal_quantiles import BITS, normal_quantiles
from torchtd.ops.noise import Noise

A, B = 0, 1
LEFT = 0


@dataclasses.dataclass(frozen=True)
class MaximizationBias(Environment):
    """A noisy bad choice that a max makes look good. Sutton & Barto (2018), example 6.7.

    In state 0 (A), action 0 (left) goes to state 1 (B) and action 1 (right) ends the episode, both with reward 0.
    Every action in B ends it with a normal reward.
    """

    actions: int = option(10, "number of actions in state B")
    mean: Setting = setting(-0.1, help="mean of the reward in B")
    std: Setting = setting(1.0, low=0, help="standard deviation of the reward in B")
    _quantiles: Tensor = derived()
    n_observations = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        actions = check_count("actions", self.actions, 2**16)
        n_actions = max(actions, 2)
        vars(self).update(
            actions=actions,
            n_actions=n_actions,
            available=torch.arange(n_actions) < torch.tensor([[2], [actions]]),
            _quantiles=normal_quantiles(),
        )

    def reset(self, noise: Noise) -> Tensor:
        return noise.full(A).int()

    def step(self, state: Tensor, action: Tensor, noise: Noise) -> tuple[Tensor, Tensor, Tensor]:
        payoff = self.mean + self.std * self._quantiles[noise.bits(BITS, "reward")]
        return torch.full_like(state, B), torch.where(state == B, payoff, 0), (state == B) | (action != LEFT)

    def model(self) -> FiniteMDP:
        """The reward in B is its mean here."""
        state, action = np.indices((2, self.n_actions)).reshape(2, -1)
        return FiniteMDP(
            state=state,
            action=action,
            next_state=B,
            reward=np.where(state == B, self.mean, 0),
            terminated=(state == B) | (action != LEFT),
            available=self.available,
        )
