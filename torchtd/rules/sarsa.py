import dataclasses
from typing import ClassVar

from torch import Tensor

from torchtd.memory.weights import Weights
from torchtd.rules.base import Transition
from torchtd.rules.trace_rule import TraceRule


@dataclasses.dataclass(frozen=True)
class Sarsa(TraceRule):
    """Sarsa(λ): bootstraps from Q(s', a'), and then takes a'. Sutton & Barto (2018), sections 6.4 and 12.7."""

    control: ClassVar[bool] = True
    on_policy: ClassVar[bool] = True

    def bootstrap(self, t: Transition, values: Weights) -> Tensor:
        return values.read(t.next_obs, t.next_action)
