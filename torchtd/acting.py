"""What learning by acting needs of an environment, a rule, a policy and features together."""

import dataclasses
from typing import NamedTuple

import numpy as np

from torchtd.envs.base import Environment
from torchtd.errors import SettingError
from torchtd.experience import Simulation
from torchtd.features import Features, Table
from torchtd.job import Settings
from torchtd.noise import Noise
from torchtd.policies import EpsilonGreedy, Fixed, Policy, check_fixed
from torchtd.rules import Rule
from torchtd.settings import check_kind
from torchtd.state import State


class Parts(NamedTuple):
    policy: Policy | None
    features: Features
    n_features: int
    n_actions: int  # 0 for state values


def fit_together(env: Environment, rule: Rule, policy: Policy | None, features: Features | None) -> Parts:
    """Fill in the defaults, and check that the parts suit each other. No setting that changes a shape may be swept."""
    policy, learns_actions = _choose_policy(env, rule, policy)
    features = Table() if features is None else features
    check_kind("features", features, Features, "td.Table()")
    return Parts(policy, features, features.count(env.n_observations), env.n_actions if learns_actions else 0)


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

    def experience(self, state: State, bound: Settings, learners: np.ndarray, noise: Noise) -> Simulation:
        assert bound.env is not None
        return Simulation(state, bound.env, bound.policy, bound.max_episode_steps, bound.rule.on_policy, noise)

    def episodes(self, learners: np.ndarray) -> int:
        return self.budget

    def allowed(self, learners: np.ndarray) -> None:
        return None
