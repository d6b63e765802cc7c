"""The expected return of acting greedily on learnt values, for many learners at once."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from torchtd.envs import FiniteMDP
from torchtd.exact.graphs import layers_without_loops
from torchtd.exact.model import Model

NEGLIGIBLE = 1e-18  # chance that an episode is still going
STATES_AT_ONCE = 2**20

# (learners, states) -> whether each action is a best one. The two broadcast, and the actions are a last axis.
Greedy = Callable[[np.ndarray, np.ndarray], np.ndarray]


def greedy_returns(mdp: FiniteMDP, greedy: Greedy, learners: np.ndarray, horizon: int) -> np.ndarray:
    """Each learner's expected undiscounted return within `horizon` steps, and its chance of finishing by then.

    `greedy` is given observations in place of states.
    """
    model = Model.of(mdp)
    seen = np.arange(model.states) if mdp.observations is None else mdp.observations
    layers = layers_without_loops(model, horizon)

    def best(learners: np.ndarray, states: np.ndarray) -> np.ndarray:
        return greedy(learners, seen[states])

    parts = np.array_split(learners, min(len(learners), -(-len(learners) * model.states // STATES_AT_ONCE)))
    if layers is None:
        return np.concatenate([_forward(model, best, part, horizon) for part in parts], axis=1)
    pairs = [(states[:, None] * model.actions + np.arange(model.actions)).ravel() for states in layers]
    sliced = [(states, model.moves[rows], model.reward[rows]) for states, rows in zip(layers, pairs, strict=True)]
    return np.stack([np.concatenate([_backward(model, best, part, sliced) for part in parts]), np.ones(len(learners))])


def _backward(
    model: Model, best: Greedy, learners: np.ndarray, layers: list[tuple[np.ndarray, sparse.csr_array, np.ndarray]]
) -> np.ndarray:
    """Where every episode ends in time, whatever the policy, one pass back from the end is exact."""
    values = np.zeros((model.states, len(learners)))
    for states, moves, reward in layers:
        q = (moves @ values + reward[:, None]).reshape(len(states), model.actions, -1)
        chosen = np.ascontiguousarray(best(learners[:, None], states).transpose(1, 2, 0))
        values[states] = np.einsum("sal,sal->sl", q, chosen) / chosen.sum(1)
    return (sparse.csr_array(model.start[None]) @ values)[0]


def _forward(model: Model, best: Greedy, learners: np.ndarray, horizon: int) -> np.ndarray:
    """Push the start distribution through the states that each learner's policy can reach."""
    size, states = len(learners) * model.states, model.states
    known = np.tile(model.start > 0, len(learners))
    frontier = np.flatnonzero(known)  # a node is learner * states + state
    found: list[tuple[np.ndarray, ...]] = []
    while len(frontier) and len(found) < horizon:
        owner, state = np.divmod(frontier, states)
        chosen = best(learners[owner], state)
        row, action = np.nonzero(chosen)
        mix = sparse.csr_array(
            (1 / chosen.sum(1)[row], (row, state[row] * model.actions + action)), (len(frontier), len(model.reward))
        )
        moves = (mix @ model.moves).tocoo()
        targets = owner[moves.row] * states + moves.col
        found.append((frontier, mix @ model.reward, mix @ model.ending, frontier[moves.row], targets, moves.data))
        frontier = np.unique(targets[~known[targets]])
        known[frontier] = True
    nodes, reward, ending, source, target, chance = (np.concatenate(column) for column in zip(*found, strict=True))
    number = np.full(size, len(nodes))  # the last row takes what lies past the horizon
    number[nodes] = np.arange(len(nodes))
    onward = sparse.csr_array((chance, (number[target], number[source])), (len(nodes) + 1, len(nodes)))[:-1]
    mass, visits = model.start[nodes % states], np.zeros(len(nodes))
    for step in range(horizon):
        visits += mass
        mass = onward @ mass
        if step % 8 == 0:
            mass[mass < NEGLIGIBLE] = 0
            if not mass.any():
                break
    returns, finished = (np.bincount(nodes // states, visits * column) for column in (reward, ending))
    return np.stack([returns, finished.clip(max=1)])
