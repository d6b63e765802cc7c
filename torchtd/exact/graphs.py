"""Which states can reach which: what decides whether undiscounted values exist."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from torchtd.exact.model import Model


def distances(moves: sparse.csr_array, targets: np.ndarray) -> np.ndarray:
    """The fewest moves from each state to one of `targets`, a mask; infinity where there is no way."""
    if not targets.any():
        return np.full(len(targets), np.inf)
    return csgraph.dijkstra(_graph(moves.T), indices=np.flatnonzero(targets), unweighted=True, min_only=True)


def can_reach(moves: sparse.csr_array, targets: np.ndarray) -> np.ndarray:
    return np.isfinite(distances(moves, targets))


def closed_loops(chain: Model) -> np.ndarray:
    """For each state of a task without actions, the number of the endless loop that it lies on, or -1."""
    count, component = csgraph.connected_components(_graph(chain.moves), connection="strong")
    source, target = chain.moves.nonzero()
    leaks = np.zeros(count, bool)
    leaks[component[source[component[source] != component[target]]]] = True
    leaks[component[chain.ending > 0]] = True
    return np.where(leaks[component], -1, component)


def free_loops(model: Model) -> np.ndarray:
    """[state, action]: the pairs on which a policy can stay for ever without any reward."""
    free = ((model.reward == 0) & (model.ending == 0)).reshape(model.states, model.actions)
    while True:
        staying = free & ~model.may_leave(free.any(1))
        if (staying == free).all():
            return free
        free = staying


def surest_way(model: Model, goals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The states from which a policy can be sure to take one of the pairs `goals`, and such a policy's actions."""
    inside = np.ones(model.states, bool)
    while True:
        safe = ~model.may_leave(inside) & inside[:, None]
        away = distances(model.under(safe.astype(np.float64)).moves, (goals & safe).any(1))
        if (np.isfinite(away) == inside).all():
            break
        inside = np.isfinite(away)
    pair, after = model.moves.nonzero()
    closer = away[after] < away[pair // model.actions]
    progress = np.bincount(pair, model.moves.data * closer, minlength=len(model.reward)).reshape(safe.shape)
    return inside, np.where(safe, progress + 2 * goals, -1).argmax(1)


def layers_without_loops(model: Model, most: int) -> list[np.ndarray] | None:
    """The states in layers, each leading only to earlier ones; None if that takes more than `most`, or cannot be."""
    before = sparse.csr_array(model.links().T)
    waiting = np.bincount(before.indices, minlength=model.states)  # successors that are in no layer yet
    layers: list[np.ndarray] = []
    layer = np.flatnonzero(waiting == 0)
    while len(layer) and len(layers) < most:
        layers.append(layer)
        earlier, counts = np.unique(before[layer].indices, return_counts=True)
        waiting[earlier] -= counts
        layer = earlier[waiting[earlier] == 0]
    return layers if sum(map(len, layers)) == model.states else None


def _graph(moves: sparse.sparray) -> sparse.csr_array:
    moves = sparse.csr_array(moves)
    return sparse.csr_array((moves.data, moves.indices.astype(np.int32), moves.indptr.astype(np.int32)), moves.shape)
