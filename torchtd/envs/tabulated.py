"""The base of environments that build their transition tables once."""

import dataclasses
from typing import Any

from torch import Tensor

from torchtd.config.component import derived
from torchtd.config.sweep import changed
from torchtd.envs.base import Environment
from torchtd.envs.finite import FiniteMDP
from torchtd.ops.noise import Noise


@dataclasses.dataclass(frozen=True)
class Tabulated(Environment):
    """Acts as the FiniteMDP that its `__post_init__` gives to `tabulate`, at its own `gamma` and time limit."""

    _mdp: FiniteMDP = derived()

    def tabulate(self, mdp: FiniteMDP, **attributes: Any) -> None:
        sizes = {name: getattr(mdp, name) for name in ("n_observations", "n_actions", "available")}
        vars(self).update(sizes, _mdp=mdp, **attributes)

    def reset(self, noise: Noise) -> Tensor:
        return self._mdp.reset(noise)

    def step(self, state: Tensor, action: Tensor, noise: Noise) -> tuple[Tensor, Tensor, Tensor]:
        return self._mdp.step(state, action, noise)

    def observation(self, state: Tensor) -> Tensor:
        return self._mdp.observation(state)

    def model(self) -> FiniteMDP:
        return changed(self._mdp, {"gamma": self.gamma, "max_episode_steps": self.max_episode_steps})
