import dataclasses
from typing import ClassVar

from torch import Tensor

from torchtd.memory.traces import Trace
from torchtd.memory.weights import Weights
from torchtd.rules.base import Transition
from torchtd.rules.trace_rule import TraceRule


@dataclasses.dataclass(frozen=True)
class QLearning(TraceRule):
    """Q-learning, and Watkins's Q(λ): bootstraps from max Q(s', ·). Sutton & Barto (2018), sections 6.5 and 12.10."""

    control: ClassVar[bool] = True

    def bootstrap(self, t: Transition, values: Weights) -> Tensor:
        return values.read_all(t.next_obs).amax(1)

    def learn(self, t: Transition, values: Weights, trace: Trace, weight: Tensor | float = 1.0) -> Tensor:
        trace.cut(where=explored(t, values))  # what follows says nothing about the greedy policy
        return super().learn(t, values, trace, weight)


def explored(t: Transition, values: Weights) -> Tensor:
    """Whether the action was not greedy. A tied action is greedy."""
    return values.read(t.obs, t.action) < values.read_all(t.obs).amax(1)
