"""What learning by acting needs of an environment, a rule, a policy and features together."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from torchtd.config.checks import check_kind
from torchtd.config.component import replace_settings
from torchtd.config.sweep import values_of
from torchtd.envs import Batch
from torchtd.envs.base import Environment
from torchtd.errors import SettingError
from torchtd.features import Features, Space, Table
from torchtd.ops.noise import Noise
from torchtd.ops.primitives import in_range
from torchtd.ops.state import State
from torchtd.policies import EpsilonGreedy, Fixed, Policy, check_fixed, within_available
from torchtd.rules import Rule
from torchtd.rules.targets import check_target
from torchtd.step.experience import Simulation
from torchtd.step.job import Components


class Parts(NamedTuple):
    policy: Policy | None
    features: Features
    n_features: int
    n_actions: int  # 0 for state values


def fit_together(env: Environment, rule: Rule, policy: Policy | None, features: Features | None) -> Parts:
    """Fill in the defaults, and check that the parts suit each other. No setting that changes a shape may be swept."""
    policy, learns_actions = _choose_policy(env, rule, policy)
    policy, n_actions = within_available(policy, env), env.n_actions if learns_actions else 0
    check_target(rule, policy, env.n_observations, env.n_actions, learns_actions, env)
    features = Table() if features is None else features
    check_kind("features", features, Features, "td.Table()")
    features = features.over(space_of(env, n_actions))
    return Parts(policy, features, features.count(env.n_observations), n_actions)


def space_of(env: Environment, n_actions: int) -> Space:
    def example() -> Tensor:
        return Batch(replace_settings(env, lambda path, value, real: values_of(value)[0]), 2).obs

    return Space(env.n_observations, env.bounds, example, n_actions)


def _choose_policy(env: Environment, rule: Rule, policy: Policy | None) -> tuple[Policy | None, bool]:
    """The policy to follow, and whether the values have an action axis."""
    learns_actions = rule.learns_actions(env.n_actions > 0, policy is not None and not policy.reads_values)
    if learns_actions and not env.n_actions:
        raise SettingError(
            f"rule {type(rule).__name__} learns action values, but env {type(env).__name__} has no actions"
        )
    if not learns_actions:
        check_fixed(policy, env.n_actions, f"rule {type(rule).__name__}")
    if isinstance(policy, Fixed):
        policy.table(env.n_observations, env.n_actions)
    return policy or (EpsilonGreedy() if learns_actions else None), learns_actions


@dataclasses.dataclass(frozen=True)
class Acting:
    budget: int
    may_stick: bool

    def experience(
        self, state: State, bound: Components, learners: np.ndarray, noise: Noise, with_prob: bool
    ) -> Simulation:
        assert bound.env is not None
        policy, limit = bound.policy, bound.max_episode_steps
        return Simulation(state, bound.env, policy, limit, noise, bound.rule.on_policy, with_prob)

    def episodes(self, learners: np.ndarray) -> int:
        return self.budget

    def allowed(self, state: State, bound: Components, learners: np.ndarray) -> Callable[[Tensor], Tensor] | None:
        if bound.env is None or bound.env.available is None:
            return None
        available = bound.env.available.to(state.device)
        return lambda obs: available[in_range(obs.long(), len(available), "an observation of the env")]
