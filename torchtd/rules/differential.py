"""Average-reward control, for tasks that never end. Sutton & Barto (2018), section 10.3."""

import dataclasses
from typing import Any

from torchtd.config.component import setting
from torchtd.config.sweep import Setting
from torchtd.memory.memory import Memory
from torchtd.memory.traces import Trace
from torchtd.memory.weights import Weights
from torchtd.rules.base import Transition
from torchtd.rules.q_learning import QLearning
from torchtd.rules.sarsa import Sarsa
from torchtd.rules.trace_rule import TraceRule


@dataclasses.dataclass(frozen=True)
class _Differential(TraceRule):
    """δ = r - R + bootstrap - value;  R += β·δ, where R estimates the reward per step."""

    gamma: Setting = setting(1.0, low=0, high=1, help="discount")
    beta: Setting = setting(0.01, low=0, help="step size of the average reward")

    def memory(self, new: Memory) -> dict[str, Any]:
        return super().memory(new) | {"average_reward": new.number()}

    def update(self, t: Transition, values: Weights, trace: Trace, average_reward: Weights) -> None:  # type: ignore[override]
        error = self.learn(dataclasses.replace(t, reward=t.reward - average_reward.read(t.obs)), values, trace)
        average_reward.add(t.obs, by=self.beta * error)


@dataclasses.dataclass(frozen=True)
class DifferentialSarsa(_Differential, Sarsa):
    """Sarsa(λ) on rewards less their learnt average."""


@dataclasses.dataclass(frozen=True)
class DifferentialQ(_Differential, QLearning):
    """Q-learning on rewards less the greedy policy's learnt average. Wan, Naik and Sutton (2021)."""
