"""The values of a task without actions."""

import dataclasses
import functools

import numpy as np

from torchtd.exact import graphs
from torchtd.exact.linear import Solver, accurate_solver
from torchtd.exact.model import Model
from torchtd.exact.value_iteration import Sweeper

DWARFS = 1e3  # a factor by which one value is so much larger than another that its rounding would show there


def chain_values(chain: Model, gamma: float) -> np.ndarray:
    """At gamma = 1 an endless loop is worth 0, ±infinity or NaN."""
    values, passing = np.zeros(chain.states), np.ones(chain.states, bool)
    if gamma == 1:
        looping = graphs.closed_loops(chain) >= 0
        gains = graphs.can_reach(chain.moves, looping & (chain.reward > 0))
        loses = graphs.can_reach(chain.moves, looping & (chain.reward < 0))
        values = np.select([gains & loses, gains, loses], [np.nan, np.inf, -np.inf], 0.0)
        passing = ~(looping | gains | loses)
    states = np.flatnonzero(passing[: chain.own_states])
    if not len(states):
        return values
    rest = chain.among(states)
    collect = _collector(rest, chain.leaving(states), gamma)
    values[states] = collect(rest.reward)
    if chain.hub and passing[-1]:
        # Solving for one lap and dividing by its chance of being the last is accurate even where that chance is tiny.
        last_lap = collect(1 - gamma + gamma * chain.leaving(np.flatnonzero(passing))[:-1])
        values[-1] = (rest.start @ values[states]) / (rest.start @ last_lap + chain.start[~passing].sum())
        whole = values[states] + (1 - last_lap) * values[-1]
        if abs(values[-1]) > DWARFS * np.abs(whole).min():
            restarting = chain.moves[states][:, [-1]].toarray()[:, 0]
            whole = values[states] + collect(gamma * restarting) * values[-1]
        values[states] = whole
    return values


def steps_left(chain: Model) -> np.ndarray:
    """The expected number of steps from each state to the end of its episode."""
    counted = np.arange(chain.states) < chain.own_states  # a hub takes no time
    return chain_values(dataclasses.replace(chain, reward=counted.astype(np.float64)), 1)


def _collector(chain: Model, leaving: np.ndarray, gamma: float) -> Solver:
    sweeper = Sweeper.of(chain, gamma)
    solver = functools.cache(lambda: accurate_solver(gamma * chain.moves, 1 - gamma + gamma * leaving))

    def collect(reward: np.ndarray) -> np.ndarray:
        values, settled = sweeper.settle(reward) if sweeper else (reward, False)
        return values if settled else solver()(reward)

    return collect
