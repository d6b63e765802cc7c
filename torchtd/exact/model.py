"""A finite task as sparse matrices over its pairs of a state and an action."""

import dataclasses

import numpy as np
from scipy import sparse

from torchtd.envs import Environment, FiniteMDP, Racetrack
from torchtd.envs.base import model_of
from torchtd.envs.racetrack.outcomes import Outcomes
from torchtd.envs.racetrack.physics import FINISHED
from torchtd.policies import Fixed, Policy, within_available

Task = FiniteMDP | Outcomes


def task_of(env: Environment, caller: str) -> Task:
    """The environment's model, or for a racetrack the same in brief."""
    return (
        env.outcomes() if isinstance(env, Racetrack) and type(env).model is Racetrack.model else model_of(env, caller)
    )


@dataclasses.dataclass(frozen=True)
class Model:
    """Pair s * actions + a is action a in state s. A task without actions has one.

    A racetrack's restarts all lead to a hub: one more state, the last, which goes on to the start states in no time.
    The model of a FiniteMDP never has one.
    """

    moves: sparse.csr_array  # [pair, state]: the chance of going on to each state
    ending: np.ndarray  # [pair]: the chance of termination
    reward: np.ndarray  # [pair]: expected
    start: np.ndarray
    actions: int
    hub: bool = False

    @classmethod
    def of(cls, mdp: Task) -> "Model":
        if isinstance(mdp, Outcomes):
            return cls._of_racetrack(mdp)
        actions = max(mdp.n_actions, 1)
        pair, on = mdp.state * actions + (0 if mdp.action is None else mdp.action), ~mdp.terminated
        moves = sparse.csr_array(
            (mdp.probability[on], (pair[on], mdp.next_state[on])), shape=(mdp.n_states * actions, mdp.n_states)
        )
        ending, reward = (np.bincount(pair, mdp.probability * column) for column in (mdp.terminated, mdp.reward))
        return cls(moves, ending, reward, mdp.start, actions)

    @classmethod
    def _of_racetrack(cls, race: Outcomes) -> "Model":
        (after, event, chances), hub = race.branches(), int(race.restarts)
        start, ends = np.pad(race.start, (0, hub)), event == FINISHED
        first = np.arange(0, after.size + 1, len(chances), dtype=np.int32)
        moves = sparse.csr_array(((~ends * chances).ravel(), after.ravel(), first), (len(after), len(start)))
        moves.sum_duplicates()
        moves.eliminate_zeros()
        moves = sparse.vstack([moves, *[sparse.csr_array(start[None])] * (hub * race.n_actions)], format="csr")
        ending, reward = (
            np.pad(part @ chances, (0, hub * race.n_actions)) for part in (ends, np.array(race.rewards)[event])
        )
        return cls(moves, ending, reward, start, race.n_actions, race.restarts)

    @property
    def states(self) -> int:
        return len(self.start)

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

    def among(self, states: np.ndarray) -> "Model":
        """What remains of a task without actions if it stops on leaving these states, of which the hub is not one."""
        return Model(self.moves[states][:, states], self.ending[states], self.reward[states], self.start[states], 1)

    def discounted(self, gamma: float) -> sparse.csr_array:
        """`moves` times the discount, which does not apply on leaving the hub."""
        moves = self.moves.copy()
        moves.data[: moves.indptr[-1 - self.hub * self.actions]] *= gamma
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


def sees_states(policy: Policy, mdp: FiniteMDP | Outcomes) -> bool:
    """Whether a table is over the model's states, as `td.solve` gives, where the learner would see less."""
    return isinstance(policy, Fixed) and mdp.n_observations != mdp.n_states == len(policy.probabilities)


def table_by_state(policy: Policy, mdp: FiniteMDP | Outcomes) -> np.ndarray:
    policy = within_available(policy, mdp) or policy
    if mdp.observations is None or sees_states(policy, mdp):
        return policy.table(mdp.n_states, mdp.n_actions)
    return policy.table(mdp.n_observations, mdp.n_actions)[mdp.observations]
