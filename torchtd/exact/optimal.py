"""Optimal values: by sweeping where that settles, and otherwise by policy iteration."""

import numpy as np

from torchtd.errors import NeverTerminates
from torchtd.exact import graphs
from torchtd.exact.chains import chain_values
from torchtd.exact.model import Model
from torchtd.exact.value_iteration import Sweeper

TIE = 1e-12  # action values this close, relative to the largest value, count as equal


def optimal_values(model: Model, gamma: float) -> tuple[np.ndarray, np.ndarray]:
    """The values, and [state, action] whether each action is a best one."""
    own = slice(len(model.reward) - model.hub * model.actions)
    # Where going on for ever is discounted or always costs, the Bellman equation has just one solution.
    one_solution = gamma < 1 or (model.reward[own][model.ending[own] == 0] < 0).all()
    if one_solution and (sweeper := Sweeper.of(model, gamma)):
        # From below, news of the end spreads through every layer in one sweep.
        values, settled = sweeper.settle(model.reward, 3 * sweeper.depth * min(model.reward.min(), 0))
        q = model.action_values(values, gamma)
        if settled:
            return values, _best(q, values)
        if gamma < 1 or (graphs.closed_loops(model.taking(q.argmax(1))) < 0).all():
            return _improve(model, gamma, q.argmax(1))
    # Start from a policy that terminates, or stays put for free. Improving it then keeps that so, where values exist.
    ends = (model.ending > 0).reshape(model.states, model.actions)
    free = graphs.free_loops(model) if gamma == 1 else np.zeros_like(ends)
    return _improve(model, gamma, np.where(free.any(1), free.argmax(1), graphs.surest_way(model, ends | free)[1]))


def _improve(model: Model, gamma: float, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    states = np.arange(model.states)
    while True:
        values = chain_values(model.taking(action), gamma)
        if np.isnan(values).any() or np.isposinf(values).any():
            raise NeverTerminates(
                "at gamma=1 the optimal values are not defined: a policy that never terminates can keep collecting "
                "reward; use gamma below 1"
            )
        q = model.action_values(values, gamma)
        best = _best(q, values)
        if best[states, action].all():
            break
        action = np.where(best[states, action], action, q.argmax(1))
    if gamma == 1:
        # Tied actions may close a loop on which the values are never collected. The policy that was found does not.
        chain = model.under(best.astype(np.float64))
        idle = (graphs.closed_loops(chain) >= 0) & np.isfinite(values) & (values != 0)
        best = np.where(graphs.can_reach(chain.moves, idle)[:, None], action[:, None] == np.arange(model.actions), best)
    return values, best


def _best(q: np.ndarray, values: np.ndarray) -> np.ndarray:
    return q >= q.max(1, keepdims=True) - TIE * np.abs(values[np.isfinite(values)]).max(initial=0)
