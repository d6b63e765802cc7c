"""The protocol of a rule, and the update that most rules share."""

import dataclasses
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

from torchtd.memory import TRACES, Memory
from torchtd.noise import Noise
from torchtd.settings import Component, Setting, choice, setting, values_of
from torchtd.traces import Trace
from torchtd.weights import Weights


@dataclasses.dataclass(frozen=True)
class Transition:
    """One step of every environment. Each tensor has one row an environment."""

    obs: Tensor
    action: Tensor  # zeros where the task has no actions
    reward: Tensor
    next_obs: Tensor  # before any reset; after termination it repeats `obs`
    next_action: Tensor | None  # for on-policy rules: the action that will be taken next
    terminated: Tensor
    truncated: Tensor  # cut short by a time limit, and not terminated
    discount: Tensor  # gamma, or 0 on termination
    noise: Noise

    @property
    def done(self) -> Tensor:
        return self.terminated | self.truncated


@dataclasses.dataclass(frozen=True)
class Rule(Component):
    """Turns each transition into increments of the weights, in branch-free tensor code."""

    control: ClassVar[bool] = False  # learns action values
    on_policy: ClassVar[bool] = False  # needs `Transition.next_action`

    alpha: Setting = setting(0.1, low=0, help="step size")
    gamma: Setting = setting(None, low=0, high=1, help="discount (default: the environment's)")

    def learns_actions(self, has_actions: bool, fixed_policy: bool) -> bool:
        """Whether the values have an action axis on this task."""
        return self.control

    def memory(self, new: Memory) -> dict[str, Any]:
        """Make what the rule keeps besides its values. `update` receives each item by its name."""
        return {}

    def finish(self, values: Weights, **memory: Any) -> None:
        """Bring `values.flat` up to date before it is read, if `update` learns in something else. Any torch code."""

    if TYPE_CHECKING:  # each rule has its own keyword arguments

        def update(self, *args: Any, **kwargs: Any) -> None: ...

    else:

        def update(self, t: Transition, values: Weights, **memory: Any) -> None:
            """Learn from one transition. Each numeric field is now a tensor with one entry an environment."""
            raise NotImplementedError(f"{type(self).__name__} needs an update(t, values) method")


@dataclasses.dataclass(frozen=True)
class TraceRule(Rule):
    """δ = r + γ·bootstrap - value;  z marks the step;  w += α·δ·z;  z *= γ·λ."""

    lam: Setting = setting(0.0, low=0, high=1, help="trace decay, λ")
    trace: str = choice(*TRACES, help="what a revisit does to the trace")

    def bootstrap(self, t: Transition, values: Weights) -> Tensor:
        """The estimate of what follows `t.next_obs`."""
        raise NotImplementedError

    def memory(self, new: Memory) -> dict[str, Any]:
        one_step = values_of(self.lam) == (0,) and (new.tabular or self.trace == "accumulating")
        return {"trace": new.one_step_trace() if one_step else new.trace(self.trace)}

    def update(self, t: Transition, values: Weights, trace: Trace) -> None:
        error = t.reward + t.discount * self.bootstrap(t, values) - values.read(t.obs, t.action)
        trace.mark(t.obs, t.action)
        trace.update(by=self.alpha * error, decay=self.gamma * self.lam)
