"""Which states can reach which: what decides whether undiscounted values exist."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from torchtd.exact.model import Model, as_graph, distances


def can_reach(moves: sparse.csr_array, targets: np.ndarray) -> np.ndarray:
    return np.isfinite(distances(moves, targets))


def closed_loops(chain: Model) -> np.ndarray:
    """For each state of a task without actions, the number of the endless loop that it lies on, or -1."""
    count, component = csgraph.connected_components(as_graph(chain.moves), connection="strong")
    source, target = chain.moves.nonzero()
    leaks = np.zeros(count, bool)
    leaks[component[source[component[source] != component[target]]]] = True
    leaks[component[chain.ending > 0]] = True
    return np.where(leaks[component], -1, component)


def free_loops(model: Model, allowed: np.ndarray | bool = True) -> np.ndarray:
    """[state, action]: the `allowed` pairs on which a policy can stay for ever without any reward."""
    free = (model.reward == 0).reshape(model.states, model.actions) & ~model.ends & allowed
    while True:
        staying = free & ~model.may_leave(free.any(1))
        if (staying == free).all():
            return free
        free = staying


def surest_way(model: Model, goals: np.ndarray, allowed: np.ndarray | bool = True) -> tuple[np.ndarray, np.ndarray]:
    """The states from which `allowed` pairs can be sure to lead to one of the pairs `goals`, and such actions."""
    inside = np.ones(model.states, bool)
    while True:
        safe = ~model.may_leave(inside) & inside[:, None] & allowed
        away = distances(model.under(safe.astype(np.float64)).moves, (goals & safe).any(1))
        if (np.isfinite(away) == inside).all():
            break
        inside = np.isfinite(away)
    pair, after = model.moves.nonzero()
    closer = away[after] < away[pair // model.actions]
    progress = np.bincount(pair, model.moves.data * closer, minlength=len(model.reward)).reshape(safe.shape)
    return inside, np.where(safe, np.where(goals, progress + 2, progress), np.where(allowed, -1, -2)).argmax(1)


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
