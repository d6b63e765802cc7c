"""Running statistics that scale observations and rewards. A learner's environments share them."""

import torch
from torch import Tensor

from torchtd.ops.state import State, Variable

EPS = 1e-8


def take_in(statistics: Tensor, samples: Tensor, state: State) -> None:
    """Update each learner's [count, means, variances] by Welford's method, with the samples of its active lanes.

    The variance has the divisor count - 1, and keeps its first value until there are two samples.
    """
    state.require_all_envs()
    samples = samples.reshape(state.learners, state.envs, -1).to(statistics.dtype)
    count, mean, variance = statistics.split([1, samples.shape[2], samples.shape[2]], 1)

    def total(values: Tensor) -> Tensor:
        return (values if state.active is None else torch.where(state.active.view(-1, state.envs, 1), values, 0)).sum(1)

    added, distance = total(torch.ones_like(samples[:, :, :1])), samples - mean[:, None]
    new_count = count + added
    new_mean = mean + total(distance) / new_count.clamp(min=1)
    squares, freedom = total(distance * (samples - new_mean[:, None])), (new_count - 1).clamp(min=0)
    new_variance = variance + (squares - torch.minimum(added, freedom) * variance) / freedom.clamp(min=1)
    statistics.copy_(torch.cat([new_count, new_mean, new_variance.clamp(min=0)], 1))


class RewardScaler:
    """Divides rewards by the standard deviation of their discounted sum so far."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._sum = Variable(state, torch.zeros(state.lanes, dtype=state.dtype, device=state.device))
        self._statistics = state.zeros(3, dtype=state.dtype, per_learner=True)

    def scaled(self, reward: Tensor, gamma: Tensor, done: Tensor) -> Tensor:
        state = self._state
        self._sum.set(torch.where(done, 0, gamma * self._sum.get()) + reward)
        take_in(self._statistics, self._sum.get(), state)
        count, _, variance = self._statistics.unbind(1)
        # The first rewards of several environments are often alike, and say nothing of the spread.
        known = (count >= 2 * state.full_envs) & (variance > 0)
        return reward / state.by_lane(torch.where(known, variance + EPS, 1).sqrt())
