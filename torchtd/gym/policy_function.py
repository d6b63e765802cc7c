"""A learnt policy as a function from observations to actions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from torchtd.envs.base import Environment
from torchtd.episodes.labels import as_labels
from torchtd.errors import SettingError
from torchtd.exact import Solution
from torchtd.features import Table
from torchtd.policies import Fixed, as_policy, greedy
from torchtd.results.result import Result, as_observations
from torchtd.step.acting import space_of

Chances = Callable[[np.ndarray], np.ndarray]  # from a batch of observations to weights [observation, action]


def policy(source: Any, *, rng: Any = 0, **coordinates: Any) -> Callable[[Any], Any]:
    """A function that gives the action for one observation, or an array of actions for a VectorEnv's batch.

    Args:
        source: A result, whose learner at `coordinates` acts greedily; or a solution, a `td.Fixed` or its table.
        rng: A seed or a NumPy generator, for ties and for a policy that is random.
    """
    if coordinates and not isinstance(source, Result):
        raise SettingError(f"{', '.join(coordinates)} can choose a learner of a result only; rng= seeds the policy")
    one = source.controller(coordinates, "a policy") if isinstance(source, Result) else None
    chances, axes = (_listed(source), 0) if one is None else (_learnt(one), _axes(one))
    labels = np.array(source.actions) if isinstance(source, Result) and source.actions is not None else None
    generator = np.random.default_rng(rng)

    def act(obs: Any) -> Any:
        obs = np.asarray(obs)
        single = obs.ndim == axes if axes else obs.ndim == 0 or (obs.ndim == 1 and obs.dtype.kind == "f")
        totals = chances(obs[None] if single else obs).cumsum(1)
        actions = (totals <= generator.random((len(totals), 1)) * totals[:, -1:]).sum(1)
        actions = actions if labels is None else labels[actions]
        return actions.item() if single else actions

    return act


def _axes(one: Result) -> int:
    """Those of an observation. Without the task it is 0, and a list of real numbers counts as one observation."""
    env = one.settings.env
    return space_of(env, 0).example().dim() - 1 if isinstance(env, Environment) else 0


def _listed(source: Any) -> Chances:
    fixed = as_policy(source.policy if isinstance(source, Solution) else source)
    if not isinstance(fixed, Fixed):
        raise SettingError(f"source must be a result or a solution with actions, a td.Fixed or a table; got {fixed!r}")
    table = fixed.probabilities.numpy()

    def chances(obs: np.ndarray) -> np.ndarray:
        if obs.ndim != 1 or obs.dtype.kind not in "iu" or obs.min() < 0 or obs.max() >= len(table):
            raise SettingError(f"this policy takes observations from 0 to {len(table) - 1}, got {obs}")
        return table[obs]

    return chances


def _learnt(one: Result) -> Chances:
    if one.states is not None:
        return _logged(one.policy(), one.states)
    if isinstance(one.settings.features, Table):
        return _listed(one.policy())
    variant = one.variants[0]
    return lambda obs: greedy(variant.predict(as_observations(obs), variant.available)[0]).cpu().numpy()


def _logged(fixed: Fixed, states: list[Any]) -> Chances:
    """By the log's own labels. In a state that the log lacks, all actions tie."""
    table = np.pad(fixed.probabilities.numpy(), [(0, 1), (0, 0)], constant_values=1)
    numbers = {label: number for number, label in enumerate(states)}
    return lambda obs: table[[numbers.get(label, -1) for label in as_labels(obs)]]
