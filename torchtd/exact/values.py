"""The values of a policy, and the optimal values."""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtd.envs import Environment, FiniteMDP
from torchtd.envs.base import check_env, model_of
from torchtd.errors import NeverTerminates, SettingError, warn
from torchtd.exact import graphs
from torchtd.exact.linear import bellman_solver
from torchtd.exact.model import Model
from torchtd.policies import Fixed, Policy, as_policy, check_fixed, table_by_state
from torchtd.settings import Sweep, check_count, check_number, is_number, require_single

TIE = 1e-12  # action values this close, relative to the largest value, count as equal
MAX_HORIZON = 1_000_000  # steps


@dataclasses.dataclass(frozen=True)
class Solution:
    """Exact values in float64, over the states of the env's model. A task without actions has no q or policy."""

    v: Tensor
    q: Tensor | None
    policy: Policy | None
    start_value: float


def evaluate(
    env: Environment, policy: Any = None, *, gamma: float | None = None, max_episode_steps: int | None = None
) -> Solution:
    """The exact values of a fixed policy, at the environment's discount unless `gamma` is given.

    With `max_episode_steps`, a value counts only that many steps. Without it nothing is cut, even where the environment
    has a time limit, because those are the values that a TD rule learns.
    """
    mdp, gamma = _task(env, gamma, "td.evaluate")
    policy, model = as_policy(policy), Model.of(mdp)
    check_fixed(policy, mdp.n_actions, "td.evaluate")
    chain = model.under(table_by_state(policy, mdp)) if policy else model
    if max_episode_steps is not None:
        later = _values_within(chain, gamma, check_count("max_episode_steps", max_episode_steps, MAX_HORIZON) - 1)
        return _solution(model, chain.action_values(later, gamma)[:, 0], later, gamma, policy)
    values = chain_values(chain, gamma)
    _report_endless(values, model.start, "the policy never terminates")
    return _solution(model, values, values, gamma, policy)


def solve(env: Environment, *, gamma: float | None = None) -> Solution:
    """The optimal values, by policy iteration, and the policy that takes each optimal action with equal chance."""
    mdp, gamma = _task(env, gamma, "td.solve")
    if not mdp.n_actions:
        return evaluate(mdp, gamma=gamma)
    model = Model.of(mdp)
    # Start from a policy that terminates, or stays put for free. Improving it then keeps that so, where values exist.
    ends = (model.ending > 0).reshape(model.states, model.actions)
    free = graphs.free_loops(model) if gamma == 1 else np.zeros_like(ends)
    action = np.where(free.any(1), free.argmax(1), graphs.surest_way(model, ends | free)[1])
    states = np.arange(model.states)
    while True:
        values = chain_values(model.under((action[:, None] == np.arange(model.actions)).astype(np.float64)), gamma)
        if np.isnan(values).any() or np.isposinf(values).any():
            raise NeverTerminates(
                "at gamma=1 the optimal values are not defined: a policy that never terminates can keep collecting "
                "reward; use gamma below 1"
            )
        q = model.action_values(values, gamma)
        best = q >= q.max(1, keepdims=True) - TIE * np.abs(values[np.isfinite(values)]).max(initial=0)
        if best[states, action].all():
            break
        action = np.where(best[states, action], action, q.argmax(1))
    _report_endless(values, model.start, "even the best policy never terminates")
    if gamma == 1:
        # Tied actions may close a loop on which the values are never collected. The policy that was found does not.
        chain = model.under(best.astype(np.float64))
        idle = (graphs.closed_loops(chain) >= 0) & np.isfinite(values) & (values != 0)
        best = np.where(graphs.can_reach(chain.moves, idle)[:, None], action[:, None] == np.arange(model.actions), best)
    return _solution(model, values, values, gamma, Fixed(best / best.sum(1, keepdims=True)))


def chain_values(chain: Model, gamma: float) -> np.ndarray:
    """The values of a task without actions. At gamma = 1 an endless loop is worth 0, ±infinity or NaN."""
    if gamma < 1:
        return bellman_solver(gamma * chain.moves)(chain.reward)
    looping = graphs.closed_loops(chain) >= 0
    gains, loses = (graphs.can_reach(chain.moves, looping & (sign * chain.reward > 0)) for sign in (1, -1))
    values = np.select([gains & loses, gains, loses], [np.nan, np.inf, -np.inf], 0.0)
    passing = np.flatnonzero(~(looping | gains | loses))
    if len(passing):
        values[passing] = bellman_solver(chain.moves[passing][:, passing])(chain.reward[passing])
    return values


def _values_within(chain: Model, gamma: float, steps: int) -> np.ndarray:
    values = np.zeros(chain.states)
    for _ in range(steps):
        values, shorter = chain.action_values(values, gamma)[:, 0], values
        if np.array_equal(values, shorter):
            break
    return values


def _task(env: Environment, gamma: float | None, caller: str) -> tuple[FiniteMDP, float]:
    check_env(env)
    require_single(env, caller)
    gamma = env.gamma if gamma is None else gamma
    if isinstance(gamma, Sweep) or not is_number(gamma):
        raise SettingError(f"{caller} takes one number as gamma, got {gamma!r}")
    check_number("gamma", gamma, 0, 1)
    return model_of(env, caller), float(gamma)


def _report_endless(values: np.ndarray, start: np.ndarray, what: str) -> None:
    endless = ~np.isfinite(values)
    if not endless.any():
        return
    at_start = np.flatnonzero(endless & (start > 0))
    if len(at_start):
        raise NeverTerminates(
            f"{what} on some episodes from start state {at_start[0]}, so at gamma=1 its value is not finite; "
            "use gamma below 1"
        )
    message = (
        f"{what} from {endless.sum():,} states, such as {endless.argmax()}: at gamma=1 their values are not finite"
    )
    warn(message)


def _solution(model: Model, values: np.ndarray, later: np.ndarray, gamma: float, policy: Policy | None) -> Solution:
    """`later` is the values one step on, which differ only under a time limit."""
    q = None if policy is None else torch.from_numpy(model.action_values(later, gamma))
    starts = model.start > 0
    return Solution(torch.from_numpy(values), q, policy, float(model.start[starts] @ values[starts]))
