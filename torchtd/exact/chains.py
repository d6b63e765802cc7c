"""The values of a task without actions."""

from collections.abc import Callable

import numpy as np

from torchtd.exact import graphs
from torchtd.exact.linear import bellman_solver
from torchtd.exact.model import Model
from torchtd.exact.value_iteration import Sweeper


def chain_values(chain: Model, gamma: float) -> np.ndarray:
    """At gamma = 1 an endless loop is worth 0, ±infinity or NaN."""
    values, passing = np.zeros(chain.states), np.ones(chain.states, bool)
    if gamma == 1:
        looping = graphs.closed_loops(chain) >= 0
        gains, loses = (graphs.can_reach(chain.moves, looping & (sign * chain.reward > 0)) for sign in (1, -1))
        values = np.select([gains & loses, gains, loses], [np.nan, np.inf, -np.inf], 0.0)
        passing = ~(looping | gains | loses)
    states = np.flatnonzero(passing[: chain.states - chain.hub])
    if not len(states):
        return values
    rest = chain.among(states)
    collect = _collector(rest, gamma)
    values[states] = collect(rest.reward)
    if chain.hub and passing[-1]:
        # Solving for one lap and dividing by its chance of being the last is accurate even where that chance is tiny.
        leaving = (chain.ending + chain.moves @ ~passing)[states]
        last_lap = collect(1 - gamma + gamma * leaving)
        values[-1] = (rest.start @ values[states]) / (rest.start @ last_lap + chain.start[~passing].sum())
        values[states] += (1 - last_lap) * values[-1]
    return values


def _collector(chain: Model, gamma: float) -> Callable[[np.ndarray], np.ndarray]:
    """A function from each state's reward to the discounted sum that follows it."""
    sweeper, solve = Sweeper.of(chain, gamma), bellman_solver(gamma * chain.moves)

    def collect(reward: np.ndarray) -> np.ndarray:
        values, settled = sweeper.settle(reward) if sweeper else (reward, False)
        return values if settled else solve(reward)

    return collect
