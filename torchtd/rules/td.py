import dataclasses

from torch import Tensor

from torchtd.memory.weights import Weights
from torchtd.rules.base import Transition
from torchtd.rules.trace_rule import TraceRule


@dataclasses.dataclass(frozen=True)
class TD(TraceRule):
    """TD(λ): learns state values by bootstrapping from V(s'). Sutton (1988)."""

    def bootstrap(self, t: Transition, values: Weights) -> Tensor:
        return values.read(t.next_obs)
