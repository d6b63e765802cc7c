"""A checked description of a run."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from torchtd.config.checks import check_kind
from torchtd.config.component import Component, given_fields, setting
from torchtd.config.grid import Grid
from torchtd.config.sweep import Setting, Sweep, Varying
from torchtd.envs.base import Environment
from torchtd.errors import SettingError
from torchtd.features import Features
from torchtd.ops.noise import Noise
from torchtd.ops.state import State
from torchtd.policies import Policy
from torchtd.rules import Rule
from torchtd.step.assembly import assemble
from torchtd.step.curves import bin_end
from torchtd.step.experience import Experience
from torchtd.step.learners import Learners

MAX_BINS = 1_000_000
# The settings that exact values and errors depend on
DECIDING = ("env",), ("policy",), ("features",), ("max_episode_steps",), ("rule", "gamma"), ("rule", "target")


@dataclasses.dataclass(frozen=True)
class Components(Component):
    """The arguments that may hold sweeps, in the order of the result's axes."""

    env: Environment | None
    rule: Rule
    policy: Policy | None
    features: Features
    init: Setting = setting(0.0)
    max_episode_steps: Any = dataclasses.field(default=None, metadata={"whole": True})

    def checked(self) -> "Components":
        check_kind("features", self.features, Features, "td.Table()")
        for part in self.env, self.rule, self.policy, self.features:
            if part is not None:
                Component.__post_init__(part)  # a user's own __post_init__ may have skipped it
                for name in (name for name in dir(type(part)) if isinstance(getattr(type(part), name), Sweep)):
                    if name not in {field.name for field in given_fields(part)}:
                        raise SettingError(f"{name} cannot be swept: it is not a dataclass field of its class")
        if isinstance(self.init, Varying):
            raise SettingError("init cannot follow a schedule")
        return self


class Source(Protocol):
    """What training and fitting do differently."""

    def experience(
        self, state: State, bound: Components, learners: np.ndarray, noise: Noise, with_prob: bool
    ) -> Experience: ...

    def episodes(self, learners: np.ndarray) -> np.ndarray | int:
        """The episode budget of each of these learners."""

    def allowed(self, state: State, bound: Components, learners: np.ndarray) -> Callable[[Tensor], Tensor] | None:
        """From observations to the actions that a max may range over, [env, action]; None is all."""

    @property
    def may_stick(self) -> bool:
        """Whether an episode could go on for ever."""


@dataclasses.dataclass(frozen=True)
class Job:
    settings: Components
    grid: Grid
    source: Source
    n_features: int
    n_actions: int  # 0 for state values
    envs: int
    unit: str  # of the budget: "step" or "episode"
    budget: int
    bins: int
    update: str
    metrics: tuple[str, ...]
    dtype: torch.dtype
    device: torch.device
    level: bool = True  # whether its learners start from the same step

    def part(self, learners: np.ndarray | range) -> "Job":
        return dataclasses.replace(self, grid=self.grid.part(learners))

    def bin_ends(self) -> np.ndarray:
        return bin_end(np.arange(1, self.bins + 1), self.budget, self.bins)

    def learners(self, exact: Tensor | None = None) -> Learners:
        """Every learner, at its start. `exact`, [learner, state], has the step itself record the RMS error."""
        state = State(self.grid.size, self.envs, self.dtype, self.device)
        return self._assemble(state, np.arange(self.grid.size), exact)

    def miniature(self, count: int, envs: int, exact: Tensor | None = None) -> Learners:
        """A few learners with the same form as the whole batch. Raises if the whole batch would not fit in memory."""
        state = State(count, min(envs, self.envs), self.dtype, self.device, stands_for=(self.grid.size, self.envs))
        last = min(self.grid.size, 2**62) - 1
        numbers = np.array([last * place // (count - 1) for place in range(count)])
        return self._assemble(state, numbers, None if exact is None else exact[numbers])

    def _assemble(self, state: State, numbers: np.ndarray, exact: Tensor | None) -> Learners:
        learners = assemble(self, state, numbers, exact)
        learners.budget.level = self.level
        return learners
