"""The expected return of acting greedily on learnt values, for many learners at once."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from torchtd.exact.graphs import distances, layers_without_loops
from torchtd.exact.model import Model, Task
from torchtd.exact.visits import Step, by_projecting, by_stepping

STATES_AT_ONCE = 2**20
FEW_STATES, FEW_LEARNERS = 20_000, 8
FEW_MOVES = 2_000  # in a learner's chain; such learners are stepped together

# (learners, states) -> their action values. The two broadcast, and the actions are a last axis.
Values = Callable[[np.ndarray, np.ndarray], np.ndarray]


def greedy_returns(mdp: Task, observed: Values, learners: np.ndarray, horizon: int) -> np.ndarray:
    """Each learner's expected undiscounted return within `horizon` steps, and its chance of finishing by then.

    `observed` is given observations in place of states.
    """
    model = Model.of(mdp)
    seen = np.pad(np.arange(mdp.n_states) if mdp.observations is None else mdp.observations, (0, int(model.hub)))
    layers = None if model.hub else layers_without_loops(model, horizon)

    def learnt(learners: np.ndarray, states: np.ndarray) -> np.ndarray:
        return observed(learners, seen[states])

    parts = np.array_split(learners, min(len(learners), -(-len(learners) * model.states // STATES_AT_ONCE)))
    if layers is None:
        return np.concatenate([_forward(model, learnt, part, horizon) for part in parts], axis=1)
    pairs = [(states[:, None] * model.actions + np.arange(model.actions)).ravel() for states in layers]
    sliced = [(states, model.moves[rows], model.reward[rows]) for states, rows in zip(layers, pairs, strict=True)]
    returns = np.concatenate([_backward(model, learnt, part, sliced) for part in parts])
    return np.stack([returns, np.ones(len(learners))])


def _best(values: np.ndarray) -> np.ndarray:
    """As `policies.greedy`, with the actions on axis 1: a maximum is slow over a short, contiguous axis."""
    return ~(values < values.max(1, keepdims=True))


def _backward(
    model: Model, learnt: Values, learners: np.ndarray, layers: list[tuple[np.ndarray, sparse.csr_array, np.ndarray]]
) -> np.ndarray:
    """Where every episode ends in time, whatever the policy, one pass back from the end is exact."""
    values = np.zeros((model.states, len(learners)))
    for states, moves, reward in layers:
        chosen = _best(np.ascontiguousarray(learnt(learners[:, None], states).transpose(1, 2, 0)))
        q = moves @ values
        q += reward[:, None]
        values[states] = np.einsum("sal,sal->sl", q.reshape(chosen.shape), chosen) / chosen.sum(1, np.int32)
    return (sparse.csr_array(model.start[None]) @ values)[0]


def _forward(model: Model, learnt: Values, learners: np.ndarray, horizon: int) -> np.ndarray:
    """Push the start distribution through the states that each learner's policy can reach."""
    nodes, chain = _reachable(model, learnt, learners, horizon)
    owner, visits = nodes // model.states, np.zeros(len(nodes))
    at_hub = model.hub & (nodes % model.states == model.states - 1)
    first = np.searchsorted(owner, np.arange(len(learners) + 1))
    alone = np.diff(chain.moves.indptr[first]) > FEW_MOVES
    for block in (slice(*first[learner : learner + 2]) for learner in np.flatnonzero(alone)):
        step = _stepper(chain.moves[block, block], np.flatnonzero(at_hub[block]))
        visits[block] = by_projecting(step, chain.start[block], horizon)
    if len(rest := np.flatnonzero(~alone[owner])):
        step = _stepper(chain.moves[rest][:, rest], np.flatnonzero(at_hub[rest]))
        visits[rest] = by_stepping(step, chain.start[rest], horizon)[0]
    returns, finished = (np.bincount(owner, visits * column) for column in (chain.reward, chain.ending))
    return np.stack([returns, finished.clip(max=1)])


def _reachable(model: Model, learnt: Values, learners: np.ndarray, horizon: int) -> tuple[np.ndarray, Model]:
    """The nodes, learner * states + state, that can be reached in time, in order; and the chain over them."""
    states, known = model.states, np.tile(model.start > 0, len(learners))
    if len(known) <= FEW_STATES and len(learners) <= FEW_LEARNERS:  # one search is faster than a layer at a time
        policies = (_best(one).astype(np.float64) for one in learnt(learners[:, None], np.arange(states)))
        chains = sparse.block_diag([model.under(policy).moves.T for policy in policies], format="csr")
        known = distances(chains, known) < horizon
    frontier = np.flatnonzero(known)
    found: list[tuple[np.ndarray, sparse.csr_array]] = []
    while len(frontier) and len(found) < horizon:
        owner, state = np.divmod(frontier, states)
        chosen = _best(np.asfortranarray(learnt(learners[owner], state)))
        counts, (row, action) = chosen.sum(1), np.nonzero(chosen)
        mix = sparse.csr_array(
            (1 / counts[row], state[row] * model.actions + action, np.append(0, counts.cumsum())),
            (len(frontier), len(model.reward)),
        )
        found.append((frontier, mix))
        pairs = model.moves[mix.indices]
        targets = (owner[row] * states).repeat(np.diff(pairs.indptr)) + pairs.indices
        frontier = np.sort(targets[~known[targets]])
        frontier = frontier[np.diff(frontier, prepend=-1) > 0]
        known[frontier] = True
    nodes = np.concatenate([layer for layer, _ in found])
    order = np.argsort(nodes)
    nodes, mix = nodes[order], sparse.vstack([mix for _, mix in found], format="csr")[order]
    number = np.full(len(known), len(nodes), np.int32)  # the last column takes what lies past the horizon
    number[nodes] = np.arange(len(nodes))
    moves = mix @ model.moves
    targets = number[(nodes - nodes % states).repeat(np.diff(moves.indptr)) + moves.indices]
    moves = sparse.csr_array((moves.data, targets, moves.indptr.astype(np.int32)), (len(nodes), len(nodes) + 1))
    return nodes, Model(moves, mix @ model.ending, mix @ model.reward, model.start[nodes % states], 1)


def _stepper(moves: sparse.csr_array, hubs: np.ndarray) -> Step:
    onward, restarts = sparse.csr_array(moves.T), moves[hubs].tocoo()
    if not len(hubs):
        return onward.__matmul__
    sources, targets = hubs[restarts.row], restarts.col.astype(np.intp)

    def step(mass: np.ndarray) -> np.ndarray:
        mass = onward @ mass
        mass[targets] += restarts.data * mass[sources]  # a hub takes no time
        mass[hubs] = 0
        return mass

    return step
