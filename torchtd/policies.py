"""Policies: how actions are chosen."""

import dataclasses
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from torchtd.envs import FiniteMDP
from torchtd.errors import SettingError
from torchtd.noise import Noise
from torchtd.primitives import in_range
from torchtd.sampling import Sampler
from torchtd.settings import Component, Setting, derived, is_number, setting


@dataclasses.dataclass(frozen=True)
class Policy(Component):
    """Chooses one action for each environment."""

    reads_values: ClassVar[bool] = False

    def choose(self, obs: Tensor, values: Tensor, noise: Noise) -> Tensor:
        """`values` is [env, action]: the learner's action values if `reads_values`, and zeros otherwise."""
        raise NotImplementedError

    def table(self, n_observations: int, n_actions: int) -> np.ndarray:
        """The chance of each action for each observation, from which exact values are computed."""
        raise SettingError(
            f"policy {type(self).__name__} has no fixed table of probabilities: pass td.Fixed or td.Uniform"
        )


def greedy(values: Tensor) -> Tensor:
    """Which actions are best, ties included. A row with NaN has them all, so that a choice is always valid."""
    return ~(values < values.amax(-1, keepdim=True))


@dataclasses.dataclass(frozen=True)
class EpsilonGreedy(Policy):
    """Takes any action with chance ε, and otherwise a best one, breaking ties at random."""

    reads_values: ClassVar[bool] = True
    epsilon: Setting = setting(0.1, low=0, high=1, help="chance of a random action")

    def choose(self, obs: Tensor, values: Tensor, noise: Noise) -> Tensor:
        candidates = greedy(values) | (noise.uniform("explore") < self.epsilon)[:, None]
        rank = candidates.cumsum(1, dtype=torch.int32)
        chosen = noise.integer(rank[:, -1], "choose").int()
        return (rank[:, :-1] <= chosen[:, None]).sum(1, dtype=torch.int32).long()

    def fixed(self, values: Tensor) -> "Fixed":
        """This policy on action values [observation, action] that no longer change."""
        if not is_number(self.epsilon):
            raise SettingError(f"epsilon must be one number to fix a policy, got {self.epsilon!r}")
        best = greedy(torch.as_tensor(values)).double()
        return Fixed((1 - self.epsilon) * best / best.sum(-1, keepdim=True) + self.epsilon / best.shape[-1])


@dataclasses.dataclass(frozen=True)
class Uniform(Policy):
    """Takes every action with the same chance."""

    def choose(self, obs: Tensor, values: Tensor, noise: Noise) -> Tensor:
        return noise.integer(values.shape[1], "choose")

    def table(self, n_observations: int, n_actions: int) -> np.ndarray:
        return np.full((n_observations, n_actions), 1 / n_actions)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fixed(Policy):
    """Follows a table: probabilities of shape [observation, action], or one action for each observation."""

    probabilities: Any
    _sampler: Sampler = derived()
    _actions: Tensor = derived()

    __eq__, __hash__ = object.__eq__, object.__hash__  # the inherited ones would ignore the table

    def __post_init__(self) -> None:
        given = self.probabilities
        table = np.array(given.detach().cpu().numpy() if isinstance(given, Tensor) else given)
        if table.ndim == 1 and table.dtype.kind in "iu" and table.size and 0 <= table.min() <= table.max() < 2**16:
            table = table[:, None] == np.arange(table.max() + 1)
        if table.ndim != 2 or table.dtype.kind not in "biuf" or not table.size:
            raise SettingError("policy must be probabilities [observation, action], or one action for each observation")
        totals = table.sum(1, dtype=np.float64)
        for row in np.flatnonzero(~(np.abs(totals - 1) < 1e-5) | (table < 0).any(1))[:1]:
            raise SettingError(f"policy probabilities must be at least 0 and sum to 1, but row {row} is {table[row]}")
        table = table / totals[:, None]
        vars(self).update(
            probabilities=torch.from_numpy(table),
            _sampler=Sampler.of((table > 0).sum(1), table[table > 0]),
            _actions=torch.from_numpy(np.nonzero(table)[1].astype(np.int32)),
        )

    def __repr__(self) -> str:
        return f"Fixed(<{' x '.join(map(str, self.probabilities.shape))} probabilities>)"

    def choose(self, obs: Tensor, values: Tensor, noise: Noise) -> Tensor:
        row = in_range(obs.long(), len(self.probabilities), "an observation of the env")
        return self._actions[self._sampler.draw(row, noise, "choose")].long()

    def table(self, n_observations: int, n_actions: int) -> np.ndarray:
        rows, columns = self.probabilities.shape
        if rows != n_observations or columns > n_actions:
            raise SettingError(
                f"policy covers {rows:,} observations and {columns} actions, "
                f"but env has {n_observations:,} and {n_actions}"
            )
        return np.pad(self.probabilities.numpy(), [(0, 0), (0, n_actions - columns)])


def as_policy(policy: Any) -> Policy | None:
    """Accept a bare table where a policy is expected."""
    if policy is None or isinstance(policy, Policy):
        return policy
    if isinstance(policy, Tensor | np.ndarray | list):
        return Fixed(policy)
    raise SettingError(f"policy must be a td.Policy, such as td.EpsilonGreedy(0.1), or a table; got {policy!r}")


def check_fixed(policy: Policy | None, n_actions: int, caller: str) -> None:
    """Check that `policy` is what a task needs when there are no action values to choose by."""
    if not n_actions and policy is not None:
        raise SettingError("policy does not apply: env has no actions")
    if n_actions and (policy is None or policy.reads_values):
        raise SettingError(
            f"policy must be a fixed one, such as td.Uniform() or td.Fixed(table): env has actions, "
            f"and {caller} has no action values to choose by"
        )


def sees_states(policy: Policy, mdp: FiniteMDP) -> bool:
    """Whether a table is over the model's states, as `td.solve` gives, where the learner would see less."""
    return isinstance(policy, Fixed) and mdp.n_observations != mdp.n_states == len(policy.probabilities)


def table_by_state(policy: Policy, mdp: FiniteMDP) -> np.ndarray:
    if mdp.observations is None or sees_states(policy, mdp):
        return policy.table(mdp.n_states, mdp.n_actions)
    return policy.table(mdp.n_observations, mdp.n_actions)[mdp.observations]
