"""The protocol of a rule."""

import dataclasses
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from torch import Tensor

from torchtd.config.checks import check_count
from torchtd.config.component import Component, setting
from torchtd.config.sweep import Setting, Varying, values_of
from torchtd.errors import SettingError
from torchtd.memory.memory import Memory
from torchtd.memory.weights import Weights
from torchtd.ops.noise import Noise
from torchtd.policies import Policy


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
    prob: Tensor | None  # for rules that `need_prob`: the chance that `action` had
    policy: Policy | None  # the one that acts, with its schedules at their present values
    n_actions: int

    @property
    def done(self) -> Tensor:
        return self.terminated | self.truncated


class ActionValues(Protocol):
    def read_all(self, obs: Tensor) -> Tensor: ...


@dataclasses.dataclass(frozen=True)
class Rule(Component):
    """Turns each transition into increments of the weights, in branch-free tensor code."""

    control: ClassVar[bool] = False  # learns action values
    on_policy: ClassVar[bool] = False  # needs `Transition.next_action`

    alpha: Setting = setting(0.1, low=0, help="step size")
    gamma: Setting = setting(None, low=0, high=1, help="discount (default: the environment's)")

    @property
    def needs_prob(self) -> bool:
        """Whether `update` reads `Transition.prob`."""
        return False

    def learns_actions(self, has_actions: bool, fixed_policy: bool) -> bool:
        """Whether the values have an action axis on this task."""
        return self.control

    def memory(self, new: Memory) -> dict[str, Any]:
        """Make what the rule keeps besides its values. The methods below receive each item by its name."""
        return {}

    if TYPE_CHECKING:  # each rule has its own keyword arguments

        def update(self, *args: Any, **kwargs: Any) -> None: ...
        def acting(self, *args: Any, **kwargs: Any) -> ActionValues: ...
        def finish(self, *args: Any, **kwargs: Any) -> None: ...

    else:

        def update(self, t: Transition, values: Weights, **memory: Any) -> None:
            """Learn from one transition. Each numeric field is now a tensor with one entry an environment."""
            raise NotImplementedError(f"{type(self).__name__} needs an update(t, values) method")

        def acting(self, values: Weights, **memory: Any) -> ActionValues:
            """What the policy chooses by."""
            return values

        def finish(self, values: Weights, **memory: Any) -> None:
            """Bring `values.flat` up to date before it is read, if `update` learns elsewhere. It is never compiled."""


def largest_count(name: str, value: Setting, high: int, low: int) -> int:
    """Check a setting that counts something, and return the most that it is across a sweep."""
    if isinstance(value, Varying):
        raise SettingError(f"{name} cannot follow a schedule")
    return max(check_count(name, number, high, low) for number in values_of(value))
