import dataclasses
import math

import numpy as np
import torch
from torch import Tensor

from torchtd.config.checks import check_count
from torchtd.config.component import option, setting
from torchtd.config.sweep import Setting
from torchtd.envs.base import Environment
from torchtd.envs.finite import FiniteMDP
from torchtd.ops.noise import Noise

PRIORITIES = 4
ACCEPT = 1


@dataclasses.dataclass(frozen=True)
class AccessControl(Environment):
    """A queue for servers, which never ends. Sutton & Barto (2018), example 10.2.

    State 4 f + p has f free servers and a customer who pays 2**p. Action 0 rejects the customer, and 1 accepts.
    """

    servers: int = option(10, "number of servers")
    release: Setting = setting(0.06, low=0, high=1, help="chance that a busy server becomes free in a step")
    n_actions = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        servers = check_count("servers", self.servers, 200)
        states = (servers + 1) * PRIORITIES
        available = (torch.arange(states)[:, None] >= PRIORITIES) | (torch.arange(2) != ACCEPT)
        vars(self).update(servers=servers, n_observations=states, available=available)

    def reset(self, noise: Noise) -> Tensor:
        return self._next_customer(self.servers, noise)

    def step(self, state: Tensor, action: Tensor, noise: Noise) -> tuple[Tensor, Tensor, Tensor]:
        free, reward = self._serve(state, action)
        done = [(free <= server) & (noise.uniform(f"server {server}") < self.release) for server in range(self.servers)]
        return self._next_customer(free + torch.stack(done, 1).sum(1), noise), reward, noise.full(False)

    def model(self) -> FiniteMDP:
        states, counts = self.n_observations, range(self.servers + 1)
        state, action, after = np.indices((states, 2, states)).reshape(3, -1)
        free, reward = (part.numpy() for part in self._serve(torch.from_numpy(state), torch.from_numpy(action)))
        busy, still_busy = self.servers - free, self.servers - after // PRIORITIES
        ways = np.array([[float(math.comb(some, kept)) for kept in counts] for some in counts])[busy, still_busy]
        chance = ways * self.release ** (busy - still_busy).clip(0) * (1 - self.release) ** still_busy
        return FiniteMDP(
            state=state,
            action=action,
            next_state=after,
            reward=reward,
            probability=chance / PRIORITIES,
            start=(np.arange(states) >= states - PRIORITIES) / PRIORITIES,
            available=self.available,
        )

    def _serve(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """The servers that are left free, and the payment."""
        free, priority = state >> 2, state & (PRIORITIES - 1)
        served = ((action == ACCEPT) & (free > 0)).long()
        return free - served, served << priority

    def _next_customer(self, free: Tensor | int, noise: Noise) -> Tensor:
        return free * PRIORITIES + noise.integer(PRIORITIES, "priority")
