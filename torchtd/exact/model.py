"""A finite task as sparse matrices over its pairs of a state and an action."""

import dataclasses
import functools

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from torchtd.envs.task import FiniteTask
from torchtd.policies import Policy, table_by_state


@dataclasses.dataclass(frozen=True)
class Model:
    """Pair s * actions + a is action a in state s. A task without actions has one.

    A task's restarts all lead to a hub: one more state, the last, which goes on to the start states in no time.
    """

    moves: sparse.csr_array  # [pair, state]: the chance of going on to each state
    ending: np.ndarray  # [pair]: the chance of termination
    reward: np.ndarray  # [pair]: expected
    start: np.ndarray
    actions: int
    hub: bool = False

    @classmethod
    def of(cls, task: FiniteTask) -> "Model":
        first, after, chance, ending, reward, restarts = task.transitions()
        actions = max(task.n_actions, 1)
        start = np.append(task.start, 0) if restarts else task.start
        moves = sparse.csr_array((chance, after, first), (len(reward), len(start)))
        moves.sum_duplicates()
        moves.eliminate_zeros()
        if restarts:
            moves = sparse.vstack([moves, *[sparse.csr_array(start[None])] * actions], format="csr")
            ending, reward = np.pad(ending, (0, actions)), np.pad(reward, (0, actions))
        return cls(moves, ending, reward, start, actions, restarts)

    @property
    def states(self) -> int:
        return len(self.start)

    @property
    def own_states(self) -> int:
        """Those of the task, without the hub."""
        return self.states - 1 if self.hub else self.states

    @property
    def own_pairs(self) -> int:
        return self.own_states * self.actions

    @property
    def ends(self) -> np.ndarray:
        """[state, action]: whether the pair can terminate."""
        return (self.ending > 0).reshape(self.states, self.actions)

    @functools.cached_property
    def steps_to_end(self) -> np.ndarray:
        """The fewest moves from each state to one that can terminate."""
        return distances(self.links(), self.ends.sum(1) > 0)

    def following(self, policy: Policy | None, task: FiniteTask) -> "Model":
        """The chain that remains under a fixed policy. A task without actions needs none."""
        return self if policy is None else self.under(table_by_state(policy, task))

    def under(self, policy: np.ndarray) -> "Model":
        """The task without actions that remains under a policy of probabilities [state, action]."""
        if len(policy) < self.states:
            policy = np.vstack([policy, np.eye(1, self.actions)])  # the hub's actions are all alike
        pairs = np.flatnonzero(policy)
        mix = sparse.csr_array((policy.ravel()[pairs], (pairs // self.actions, pairs)), shape=self.moves.shape[::-1])
        return Model(mix @ self.moves, mix @ self.ending, mix @ self.reward, self.start, 1, self.hub)

    def taking(self, action: np.ndarray) -> "Model":
        """The same under a policy of one action for each state."""
        pairs = np.arange(self.states) * self.actions + action
        return Model(self.moves[pairs], self.ending[pairs], self.reward[pairs], self.start, 1, self.hub)

    def links(self) -> sparse.csr_array:
        """[state, state]: above 0 where some action can lead from one to the other."""
        first = self.moves.indptr[:: self.actions]
        links = sparse.csr_array((self.moves.data, self.moves.indices, first), (self.states,) * 2, copy=True)
        links.sum_duplicates()
        return links

    def stopping_at(self, pairs: np.ndarray) -> "Model":
        """The task in which these pairs, a mask [state, action], terminate."""
        going_on = sparse.diags_array((~pairs).ravel().astype(np.float64), format="csr")
        return dataclasses.replace(self, moves=going_on @ self.moves, ending=np.where(pairs.ravel(), 1, self.ending))

    def among(self, states: np.ndarray) -> "Model":
        """What remains of a task without actions if it stops on leaving these states, of which the hub is not one."""
        return Model(self.moves[states][:, states], self.ending[states], self.reward[states], self.start[states], 1)

    def leaving(self, states: np.ndarray) -> np.ndarray:
        """In a task without actions, the chance that each of these states terminates or moves to any other."""
        outside = np.ones(self.states)
        outside[states] = 0
        return (self.ending + self.moves @ outside)[states]

    def discounted(self, gamma: float) -> sparse.csr_array:
        """`moves` times the discount, which does not apply on leaving the hub."""
        moves = self.moves.copy()
        moves.data[: moves.indptr[self.own_pairs]] *= gamma
        return moves

    def action_values(self, values: np.ndarray, gamma: float) -> np.ndarray:
        if self.hub:
            last_row = slice(self.moves.indptr[-2], None)
            values = np.append(values[:-1], self.moves.data[last_row] @ values[self.moves.indices[last_row]])
        q = self.moves @ (gamma * values)
        q += self.reward
        if self.hub:
            q[-self.actions :] = values[-1]
        return q.reshape(self.states, self.actions)

    def may_leave(self, inside: np.ndarray) -> np.ndarray:
        """[state, action]: whether the pair can go on to a state that is not `inside`."""
        return (self.moves @ (~inside).astype(np.float64) > 0).reshape(self.states, self.actions)


def distances(moves: sparse.csr_array, targets: np.ndarray) -> np.ndarray:
    """The fewest moves from each state to one of `targets`, a mask; infinity where there is no way."""
    if not targets.any():
        return np.full(len(targets), np.inf)
    return csgraph.dijkstra(as_graph(moves.T), indices=np.flatnonzero(targets), unweighted=True, min_only=True)


def as_graph(moves: sparse.sparray) -> sparse.csr_array:
    """With the 32-bit indices that `csgraph` takes."""
    moves = sparse.csr_array(moves)
    return sparse.csr_array((moves.data, moves.indices.astype(np.int32), moves.indptr.astype(np.int32)), moves.shape)
