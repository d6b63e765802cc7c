"""The expected return of acting greedily on learnt values, for many learners at once."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
from scipy import sparse

from torchtd.envs.task import FiniteTask, observed
from torchtd.exact.chains import chain_values
from torchtd.exact.graphs import can_reach, layers_without_loops
from torchtd.exact.linear import eliminate
from torchtd.exact.model import Model, distances
from torchtd.exact.occupancy import Step, by_projecting, by_stepping, for_ever

CUT, LATEST_CUT = 1_000, 100_000  # steps, for an episode that can no longer finish
LATE = 1e-15  # the chance of finishing after the cut, above which those episodes are followed to their end
FAINT = 1e-4  # of the largest reward; a smaller discounted return is solved for, to keep its digits
STATES_AT_ONCE = 2**20
FEW_STATES, FEW_LEARNERS = 20_000, 8
STEPPED_TOGETHER, SOLVED_TOGETHER = 2_000, 600  # the most moves in the chains of such learners

# (learners, states) -> their action values. The two broadcast, and the actions are a last axis.
Values = Callable[[np.ndarray, np.ndarray], np.ndarray]


def greedy_returns(
    task: FiniteTask, by_observation: Values, learners: np.ndarray, horizon: int | None, gamma: float = 1.0
) -> np.ndarray:
    """[expected return or chance of finishing, learner], within `horizon` steps if there is such a limit.

    Without one, an episode is followed for as long as it can still finish. At gamma = 1, one that no longer can is cut
    at CUT steps, or at twice the task's shortest episode if that is more.
    """
    model, seen = Model.of(task), observed(task)
    if model.hub:
        seen = np.append(seen, 0)
    layers = None if model.hub else layers_without_loops(model, horizon or CUT)

    def learnt(learners: np.ndarray, states: np.ndarray) -> np.ndarray:
        return by_observation(learners, seen[states])

    parts = np.array_split(learners, min(len(learners), math.ceil(len(learners) * model.states / STATES_AT_ONCE)))
    if layers is None:
        return np.hstack([_forward(model, learnt, part, horizon, gamma) for part in parts])
    moves = model.discounted(gamma)
    pairs = [(states[:, None] * model.actions + np.arange(model.actions)).ravel() for states in layers]
    sliced = [(states, moves[rows], model.reward[rows]) for states, rows in zip(layers, pairs, strict=True)]
    returns = np.concatenate([_backward(model, learnt, part, sliced) for part in parts])
    return np.stack([returns, np.ones(len(learners))])


def policy_return(task: FiniteTask, chances: np.ndarray) -> tuple[float, float]:
    """The same two numbers for one policy of `chances` [state, action], with no limit and no discount."""
    chain = Model.of(task).under(chances)

    def only_action(learners: np.ndarray, states: np.ndarray) -> np.ndarray:
        return np.zeros((*np.broadcast(learners, states).shape, 1))

    returns, finished = _forward(chain, only_action, np.arange(1), None, 1)
    return returns.item(), finished.item()


@dataclasses.dataclass(frozen=True)
class _Chains:
    """The chains that the greedy policies of several learners leave, side by side. A node is a learner in a state."""

    chain: Model  # over the nodes
    owner: np.ndarray  # [node]: the learner's place, ascending
    state: np.ndarray  # [node]
    at_hub: np.ndarray  # [node]

    def totals(self, amounts: np.ndarray) -> np.ndarray:
        return np.bincount(self.owner, amounts)

    def visits(self, steps: int, gamma: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
        """The discounted visits to each node within these steps, and the discounted chance of being there next."""
        moves, start = self._discounted(gamma), self.chain.start
        visits, left = np.zeros((2, len(start)))
        alone, together = self._split(np.ones(self.owner[-1] + 1, bool), STEPPED_TOGETHER)
        for nodes in alone:
            visits[nodes], left[nodes] = by_projecting(self._stepper(moves[nodes, nodes], nodes), start[nodes], steps)
        if len(together):
            step = self._stepper(moves[together][:, together], together)
            visits[together], left[together] = by_stepping(step, start[together], steps)
        return visits, left

    def ahead(self, mass: np.ndarray, live: np.ndarray, wanted: np.ndarray, gamma: float = 1.0) -> np.ndarray:
        """[reward or ending, learner]: all that the `wanted` learners collect in `live` nodes, from `mass` on."""
        chain, moves = self.chain, self._discounted(gamma)
        gains = np.column_stack([chain.reward, chain.ending]) * live[:, None]
        collected = np.zeros_like(gains)
        alone, together = self._split(wanted, SOLVED_TOGETHER)
        for block in alone:
            nodes = block.start + np.flatnonzero(live[block])
            visits = for_ever(self._stepper(moves[nodes][:, nodes], nodes), mass[nodes])
            if visits is not None:
                collected[nodes] = visits[:, None] * gains[nodes]
            faint = gamma < 1 and abs(collected[nodes, 0].sum()) < FAINT * np.abs(gains[nodes, 0]).max()
            if visits is None or faint:
                collected[block] = _weighted(mass[block], self._values(block, gains[block], gamma))
        if len(nodes := together[live[together]]):
            leaving = np.where(self.at_hub[nodes], 0, 1 - gamma) + gamma * chain.leaving(nodes)
            values = eliminate(moves[nodes][:, nodes], leaving, gains[nodes], self.state[nodes])
            collected[nodes] = _weighted(mass[nodes], values)
        return np.stack([self.totals(column) for column in collected.T])

    def _values(self, block: slice, gains: np.ndarray, gamma: float) -> np.ndarray:
        """Of one learner's nodes, under each column of `gains`."""
        chain, has_hub = self.chain, bool(self.at_hub[block][-1])
        moves, ending, start = chain.moves[block, block], chain.ending[block], chain.start[block]
        return np.column_stack([chain_values(Model(moves, ending, gain, start, 1, has_hub), gamma) for gain in gains.T])

    def _discounted(self, gamma: float) -> sparse.csr_array:
        if gamma == 1:
            return self.chain.moves
        return sparse.diags_array(np.where(self.at_hub, 1, gamma), format="csr") @ self.chain.moves

    def _split(self, wanted: np.ndarray, most: int) -> tuple[list[slice], np.ndarray]:
        """The nodes of each wanted learner that has over `most` moves, and those of the other wanted ones."""
        first = np.searchsorted(self.owner, np.arange(len(wanted) + 1))
        large = np.diff(self.chain.moves.indptr[first]) > most
        alone = [slice(first[learner], first[learner + 1]) for learner in np.flatnonzero(wanted & large)]
        return alone, np.flatnonzero((wanted & ~large)[self.owner])

    def _stepper(self, moves: sparse.csr_array, nodes: slice | np.ndarray) -> Step:
        onward, hubs = sparse.csr_array(moves.T), np.flatnonzero(self.at_hub[nodes])
        if not len(hubs):
            return onward.__matmul__
        restarts = moves[hubs].tocoo()
        sources, targets = hubs[restarts.row], restarts.col.astype(np.intp)

        def step(mass: np.ndarray) -> np.ndarray:
            mass = onward @ mass
            mass[targets] += restarts.data * mass[sources]  # a hub takes no time
            mass[hubs] = 0
            return mass

        return step


def _weighted(mass: np.ndarray, values: np.ndarray) -> np.ndarray:
    return mass[:, None] * np.where(mass[:, None] > 0, values, 0)  # a value may be infinite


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


def _forward(model: Model, learnt: Values, learners: np.ndarray, horizon: int | None, gamma: float) -> np.ndarray:
    """Push the start distribution through the states that each learner's policy can reach."""
    chains = _reachable(model, learnt, learners, horizon)
    reward = chains.chain.reward
    if horizon is None:
        returns, finished = _unlimited(chains, model)
        if gamma < 1:
            everywhere, everyone = np.ones(len(reward), bool), np.ones(len(learners), bool)
            returns = chains.ahead(chains.chain.start, everywhere, everyone, gamma)[0]
    else:
        visits = chains.visits(horizon)[0]
        finished = chains.totals(visits * chains.chain.ending)
        returns = chains.totals(reward * (visits if gamma == 1 else chains.visits(horizon, gamma)[0]))
    return np.stack([returns, finished.clip(max=1)])


def _unlimited(chains: _Chains, model: Model) -> tuple[np.ndarray, np.ndarray]:
    """Stepping up to the cut settles most learners. Those that may finish later need their equations solved."""
    chain = chains.chain
    visits, left = chains.visits(CUT)
    returns, finished = chains.totals(visits * chain.reward), chains.totals(visits * chain.ending)
    if not left.any():
        return returns, finished
    to_end = distances(chain.moves, chain.ending > 0)
    live = np.isfinite(to_end)
    late, trapped = chains.totals(left * live) > LATE, chains.totals(~live) > 0
    shortest = to_end[chain.start > 0].min() + 1  # the task's own is no longer, and takes more time to find
    cut = _cut(model) if trapped.any() and 2 * shortest > CUT else CUT
    if cut > CUT:
        returns += chains.totals((chains.visits(cut)[0] - visits) * chain.reward * ~live)
    if late.any():
        later_returns, later_finished = chains.ahead(left, live, late)
        returns += later_returns
        finished = np.where(late & ~trapped, 1, finished + later_finished)
    return returns, finished


def _cut(model: Model) -> int:
    """Late enough that a policy that loops does not look better than one that walks a long way to the end."""
    shortest = model.steps_to_end[model.start > 0].min() + 1
    return int(min(2 * shortest, LATEST_CUT)) if math.isfinite(shortest) else CUT


def _reachable(model: Model, learnt: Values, learners: np.ndarray, horizon: int | None) -> _Chains:
    """The chains over the nodes that can be reached in time. Here a node's number is learner * states + state."""
    states, known = model.states, np.tile(model.start > 0, len(learners))

    def search() -> np.ndarray:
        policies = (_best(one).astype(np.float64) for one in learnt(learners[:, None], np.arange(states)))
        backwards = sparse.block_diag([model.under(policy).moves.T for policy in policies], format="csr")
        return distances(backwards, known) < horizon if horizon else can_reach(backwards, known)

    frontier = np.flatnonzero(known)
    if len(known) <= FEW_STATES and len(learners) <= FEW_LEARNERS:  # one search is faster than a layer at a time
        known = search()
        frontier = np.flatnonzero(known)
    found: list[tuple[np.ndarray, sparse.csr_array]] = []
    while len(frontier) and len(found) != horizon:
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
        if horizon is None and len(found) == CUT:  # so many layers that one search is faster here too
            targets = np.flatnonzero(search())
        frontier = np.sort(targets[~known[targets]])
        frontier = frontier[np.diff(frontier, prepend=-1) > 0]
        known[frontier] = True
    nodes = np.concatenate([layer for layer, _ in found])
    order = np.argsort(nodes)
    nodes, mix = nodes[order], sparse.vstack([mix for _, mix in found], format="csr")[order]
    owner, state = np.divmod(nodes, states)
    number = np.full(len(known), len(nodes), np.int32)  # one more column takes what lies past the horizon
    number[nodes] = np.arange(len(nodes))
    moves = mix @ model.moves
    targets = number[(nodes - state).repeat(np.diff(moves.indptr)) + moves.indices]
    columns = len(nodes) if horizon is None else len(nodes) + 1
    moves = sparse.csr_array((moves.data, targets, moves.indptr.astype(np.int32)), (len(nodes), columns))
    chain = Model(moves, mix @ model.ending, mix @ model.reward, model.start[state], 1)
    return _Chains(chain, owner, state, state == model.own_states)
