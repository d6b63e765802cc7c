"""A checked description of a run, and the assembly of its learners."""

import dataclasses
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from torchtd.budget import Clock, EpisodeBudget, StepBudget
from torchtd.envs.base import Environment
from torchtd.errors import SettingError
from torchtd.experience import Experience
from torchtd.features import Features
from torchtd.memory import Memory
from torchtd.noise import Noise, stream_keys
from torchtd.policies import Policy
from torchtd.recording import Recorder, bin_end
from torchtd.rules import Rule
from torchtd.settings import Component, Setting, Sweep, Varying, changed, check_kind, given_fields, setting
from torchtd.state import State
from torchtd.step import Learners
from torchtd.sweep import Grid
from torchtd.weights import Weights

MAX_BINS = 1_000_000


@dataclasses.dataclass(frozen=True)
class Settings(Component):
    """The arguments that may hold sweeps, in the order of the result's axes."""

    env: Environment | None
    rule: Rule
    policy: Policy | None
    features: Features
    init: Setting = setting(0.0)
    max_episode_steps: Any = None

    def checked(self) -> "Settings":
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

    def experience(self, state: State, bound: Settings, learners: np.ndarray, noise: Noise) -> Experience: ...

    def episodes(self, learners: np.ndarray) -> np.ndarray | int:
        """The episode budget of each of these learners."""

    def allowed(self, learners: np.ndarray) -> Tensor | None:
        """The actions that a max may range over, [learner, observation, action]; None is all."""

    @property
    def may_stick(self) -> bool:
        """Whether an episode could go on for ever."""


@dataclasses.dataclass(frozen=True)
class Job:
    settings: Settings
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
        settings, gamma = self.settings, 1.0 if self.settings.env is None else self.settings.env.gamma
        if settings.rule.gamma is None and not isinstance(gamma, Sweep):
            settings = changed(settings, {"rule": changed(settings.rule, {"gamma": float(gamma)})})
        bound = self.grid.bind(settings, numbers, state)
        rule = bound.rule
        if rule.gamma is None and bound.env is not None:
            rule = changed(rule, {"gamma": bound.env.gamma})
        seeds = torch.from_numpy(self.grid.seeds(numbers))
        keys = stream_keys(seeds[:, None], torch.arange(state.envs)).ravel()
        noise = Noise(state.constant(keys, torch.int64), state.dtype)
        values = Weights(state, bound.features, self.n_features, self.n_actions, bound.init, self.update)
        if (allowed := self.source.allowed(numbers)) is not None:
            values.allowed = state.adopt(allowed)
        memory, clock = Memory(values), Clock(state)
        budget = StepBudget(state, clock) if self.unit == "step" else self._episode_budget(state, clock, numbers)
        experience = self.source.experience(state, bound, numbers, noise)
        recorder = Recorder(state, self.metrics, self.budget, self.bins, values, exact)
        kept = self.settings.rule.memory(memory)
        budget.aim(self.budget)
        return Learners(state, rule, memory, kept, experience, noise, clock, budget, recorder)

    def _episode_budget(self, state: State, clock: Clock, numbers: np.ndarray) -> EpisodeBudget:
        episodes = state.constant(self.source.episodes(numbers), torch.int64)
        return EpisodeBudget(state, clock, episodes, self.source.may_stick)
