"""How often a task without actions is in each state."""

import numpy as np
from scipy import sparse

from torchtd.exact import graphs
from torchtd.exact.linear import bellman_solver
from torchtd.exact.model import Model
from torchtd.exact.visits import by_stepping

PROBING = 1 - 1e-4  # a discount under which the most visited state of a loop is a common one in the long run too


def long_run_shares(chain: Model, limit: int | None) -> np.ndarray:
    """The long-run share of steps that start in each state, when a new episode follows each end or cut."""
    if limit is not None:
        visits = by_stepping(sparse.csr_array(chain.moves.T).dot, chain.start, limit)[0]
        return visits / visits.sum()
    loop, reached = graphs.closed_loops(chain), graphs.can_reach(chain.moves.T, chain.start > 0)
    passing, looping = np.flatnonzero(reached & (loop < 0)), np.flatnonzero(reached & (loop >= 0))
    visits = np.zeros(chain.states)
    if len(passing):
        visits[passing] = _visits(chain.among(passing).moves, chain.start[passing])
    if len(looping):  # sooner or later an episode enters a loop, and stays
        entering, loop = (chain.start + visits @ chain.moves)[looping], loop[looping]
        visits[passing] = 0
        visits[looping] = _within_loops(chain.among(looping).moves, loop) * np.bincount(loop, entering)[loop]
    return (visits / visits.sum()).clip(0)


def _visits(moves: sparse.csr_array, start: np.ndarray) -> np.ndarray:
    return bellman_solver(sparse.csr_array(moves.T))(start)


def _within_loops(moves: sparse.csr_array, loop: np.ndarray) -> np.ndarray:
    """Each state's share of its own loop, from the visits between two returns to one state of that loop."""
    order = np.argsort(-_visits(PROBING * moves, np.ones(len(loop))))
    home = np.zeros(len(loop))
    home[order[np.unique(loop[order], return_index=True)[1]]] = 1
    visits = _visits(moves @ sparse.diags_array(1 - home), home)
    return visits / np.bincount(loop, visits)[loop]
